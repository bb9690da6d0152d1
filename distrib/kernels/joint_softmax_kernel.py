"""The CPU kernel behind `joint_softmax`. In each array, [0] holds values and [1] the loss's gradient by them."""

import numpy as np

from distrib.kernels.jit import tight_kernel
from distrib.kernels.vector_math import MASKED, TINY, add_scaled, fill, inner, set_scaled, softmax_in_place


@tight_kernel
def loss_and_gradients(
    users: np.ndarray,
    items: np.ndarray,
    negatives: np.ndarray,
    dots: np.ndarray,
    seen: np.ndarray,
    weights: np.ndarray,
    sharpness: np.float32,
    pairs: np.ndarray,
    halves: np.ndarray,
    bounds: np.ndarray,
    term_weights: np.ndarray,
    by_row: np.ndarray,
    by_column: np.ndarray,
    scratch: np.ndarray,
) -> float:
    """Fills in every gradient but the part that flows through `dots`, which is left to matrix products."""
    zero, tiny, count = np.float32(0), np.float32(TINY), seen.shape[2]
    (uu, ii, ui), (by_uu, by_ii, by_ui) = (
        (by_row[0, 0], by_row[0, 1], by_row[0, 2]),
        (by_row[1, 0], by_row[1, 1], by_row[1, 2]),
    )
    cosines, shares, loss = scratch[0], scratch[1], 0.0
    for group in range(len(seen)):
        for term in range(len(term_weights)):
            for column in range(count):
                square = tiny
                for half in range(bounds[term], bounds[term + 1]):
                    vector = negatives[0, halves[half, 2], group, column]
                    square += inner(vector, vector)
                by_column[0, term, column], by_column[1, term, column] = np.float32(1) / np.sqrt(square), zero
        for row in range(seen.shape[1]):
            masked = seen[group, row]
            for part in range(users.shape[1]):
                uu[part], by_uu[part] = inner(users[0, part, group, row], users[0, part, group, row]), zero
            for part in range(items.shape[1]):
                ii[part], by_ii[part] = inner(items[0, part, group, row], items[0, part, group, row]), zero
            for pair in range(len(pairs)):
                ui[pair] = inner(users[0, pairs[pair, 0], group, row], items[0, pairs[pair, 1], group, row])
                by_ui[pair] = zero
            for product in range(dots.shape[1]):
                fill(dots[1, product, group, row], zero)
            for term in range(len(term_weights)):
                column_scales, column_totals = by_column[0, term], by_column[1, term]
                user_square, item_square, positive = tiny, tiny, zero
                fill(cosines, zero)
                for half in range(bounds[term], bounds[term + 1]):
                    user_square += uu[halves[half, 0]]
                    item_square += ii[halves[half, 1]]
                    positive += ui[halves[half, 3]]
                    add_scaled(cosines, np.float32(1), dots[0, halves[half, 4], group, row])
                scale = sharpness / np.sqrt(user_square)
                positive_scale = scale / np.sqrt(item_square)
                positive *= positive_scale
                for column in range(count):
                    cosines[column] *= scale * column_scales[column]
                    shares[column] = MASKED if masked[column] else cosines[column]
                row_loss, to_share, missed = softmax_in_place(shares, positive)
                weight = term_weights[term] * weights[group, row]
                loss += weight * row_loss
                # A logit z has dz/dv = −z·v/|v|² through the norm of either of its vectors.
                by_positive, through_user = -weight * missed, zero
                for column in range(count):
                    pull = weight * to_share * shares[column]
                    through_user += pull * cosines[column]
                    column_totals[column] += pull * cosines[column]
                    shares[column] = pull * column_scales[column]
                for half in range(bounds[term], bounds[term + 1]):
                    by_uu[halves[half, 0]] -= (through_user + by_positive * positive) / user_square
                    by_ii[halves[half, 1]] -= by_positive * positive / item_square
                    by_ui[halves[half, 3]] += by_positive * positive_scale
                    add_scaled(dots[1, halves[half, 4], group, row], scale, shares)
            for part in range(users.shape[1]):
                set_scaled(users[1, part, group, row], by_uu[part], users[0, part, group, row])
            for part in range(items.shape[1]):
                set_scaled(items[1, part, group, row], by_ii[part], items[0, part, group, row])
            for pair in range(len(pairs)):
                user, item = pairs[pair, 0], pairs[pair, 1]
                add_scaled(users[1, user, group, row], by_ui[pair], items[0, item, group, row])
                add_scaled(items[1, item, group, row], by_ui[pair], users[0, user, group, row])
        for column in range(count):
            for part in range(negatives.shape[1]):
                fill(negatives[1, part, group, column], zero)
            for term in range(len(term_weights)):
                factor = -by_column[1, term, column] * by_column[0, term, column] * by_column[0, term, column]
                for half in range(bounds[term], bounds[term + 1]):
                    part = halves[half, 2]
                    add_scaled(negatives[1, part, group, column], factor, negatives[0, part, group, column])
    return loss
