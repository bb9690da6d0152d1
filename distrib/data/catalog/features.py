"""Each item's features and their weights, from the table `entries`.

A feature is a token that at least two items share. Its weight is its rarity (the inverse document frequency), shared
among the tokens of its cell, so that a long description does not drown a category.
"""

from pathlib import Path

import numpy as np

from distrib import shortage
from distrib.data.catalog.catalog import CODE, ID, Catalog
from distrib.data.catalog.fields import Field
from distrib.data.database import identifier, literal
from distrib.data.logs.names import BLANK_CELLS
from distrib.data.logs.relation import Relation
from distrib.errors import UserError

# An item keeps its heaviest features. Each costs a lookup for every row that is trained.
MAX_ITEM_FEATURES = 32
MAX_FEATURES = 1 << 18
MAX_VECTOR_SIZE = 8192
MAX_TOKEN_CHARACTERS = 100
NO_VOCABULARY = "SELECT 0 AS id, '' AS field, '' AS token, 0::DOUBLE AS rarity WHERE false"


def write_features(
    entries: Relation, folder: Path, fields: list[Field], is_known: str, num_items: int, earlier: Catalog | None
) -> int:
    """Returns the number of features. It, the width of an item's bag and each feature's id stay as in `earlier`.

    Only the rows that meet `is_known` shape the vocabulary, so that no later item changes an earlier one's features.
    The items that the table `earlier` describes just so keep the features that they have, and that a model has learned.
    """
    database, fields = entries.database, [field for field in fields if field.kind != "vector"]
    columns = [identifier(field.name) for field in fields]
    same = "".join(f" AND new.{each} IS NOT DISTINCT FROM cast_to_type(old.{each}, new.{each})" for each in columns)
    old = f"earlier AS old ON new.{ID} = old.{ID}{same}" if earlier else "entries AS old ON false"
    database.replace("unchanged", f"SELECT new.{CODE} AS code, old.{CODE} AS earlier_code FROM entries new JOIN {old}")
    database.run("DROP TABLE IF EXISTS earlier")
    cells = [
        f"""SELECT {CODE} AS code, {is_known} AS is_known, {literal(field.name)} AS field,
            unnest(list_distinct({field.tokens(entries.kinds[field.name])})) AS token FROM entries"""
        for field in fields
    ] or ["SELECT 0 AS code, false AS is_known, '' AS field, '' AS token"]
    is_token = f"token NOT IN {BLANK_CELLS} AND length(token) <= {MAX_TOKEN_CHARACTERS}"
    database.replace("tokens", f"FROM ({' UNION ALL '.join(cells)}) WHERE {is_token}")
    kept = f"FROM {database.parquet(earlier.path_of('vocabulary.parquet'))}" if earlier else NO_VOCABULARY
    database.replace("vocabulary", kept)
    used, known = database.row(f"SELECT (SELECT count(*) FROM vocabulary), count(*) FILTER ({is_known}) FROM entries")
    database.run(
        f"""INSERT INTO vocabulary
        SELECT {used} - 1 + row_number() OVER (ORDER BY count(*) DESC, field, token) AS id, field, token,
            ln({known} / count(*))
        FROM tokens ANTI JOIN vocabulary USING (field, token) WHERE is_known GROUP BY field, token
        HAVING count(*) BETWEEN 2 AND {known - 1} AND bool_or(code NOT IN (SELECT code FROM unchanged))
        QUALIFY id < {earlier.num_features if earlier else MAX_FEATURES}"""
    )
    database.run(f"COPY (FROM vocabulary ORDER BY id) TO {literal(folder / 'vocabulary.parquet')}")
    weight = "rarity / sqrt(count(*) OVER (PARTITION BY code, field)) AS weight"
    database.replace("bags", f"SELECT code, is_known, id, {weight} FROM tokens JOIN vocabulary USING (field, token)")
    if earlier:
        num_features, width = earlier.num_features, earlier.features.shape[1]
    else:
        used = database.value("SELECT count(*) FROM vocabulary")
        sizes = "SELECT count(*) AS size FROM bags WHERE is_known GROUP BY code"
        width = min(database.value(f"SELECT quantile_disc(size, 0.95) FROM ({sizes})") or 1, MAX_ITEM_FEATURES)
        num_features = used + used // 4 + 64
    features = _mapped(folder / "features.npy", np.int32, num_items, width)
    weights = _mapped(folder / "feature_weights.npy", np.float32, num_items, width)
    ranked = f"""SELECT code, id, weight, row_number() OVER (PARTITION BY code ORDER BY weight DESC, id) - 1 AS place
        FROM bags QUALIFY place < {width}"""
    for batch in database.batches(ranked):
        features[batch["code"], batch["place"]] = batch["id"]
        weights[batch["code"], batch["place"]] = batch["weight"]
    norms = np.sqrt(np.einsum("if,if->i", weights, weights))[:, None]
    np.divide(weights, norms, out=weights, where=norms > 0)
    if earlier:
        for batch in database.batches("FROM unchanged"):
            features[batch["code"]] = earlier.features[batch["earlier_code"]]
            weights[batch["code"]] = earlier.feature_weights[batch["earlier_code"]]
    features.flush()
    weights.flush()
    database.run("DROP TABLE tokens; DROP TABLE vocabulary; DROP TABLE bags; DROP TABLE unchanged")
    return num_features


def write_vectors(entries: Relation, folder: Path, fields: list[Field], num_items: int, earlier: Catalog | None) -> int:
    """The ready-made vectors as they are, side by side. Returns their whole length."""
    cells = {field.name: field.vector(entries.kinds[field.name]) for field in fields if field.kind == "vector"}
    queries = {name: f"(SELECT {CODE}, {cell} AS vector, {ID} AS id FROM entries)" for name, cell in cells.items()}
    sizes = [_vector_size(entries.over(query), name) for name, query in queries.items()]
    if earlier and sum(sizes) != (size := earlier.schema["vector_size"]):
        raise UserError(f"{entries.name} has vectors of {sum(sizes)} numbers, and the run's have {size}")
    if sum(sizes) > MAX_VECTOR_SIZE:
        raise UserError(f"{entries.name} has vectors of {sum(sizes):,} numbers; the limit is {MAX_VECTOR_SIZE:,}")
    if sum(sizes):
        vectors, start = _mapped(folder / "vectors.npy", np.float32, num_items, sum(sizes)), 0
        for query, size in zip(queries.values(), sizes, strict=True):
            for batch in entries.database.connection.sql(f"FROM {query} WHERE len(vector) > 0").to_arrow_reader(4096):
                vectors[batch[0].to_numpy(), start : start + size] = batch[1].flatten().to_numpy().reshape(-1, size)
            start += size
        vectors.flush()
    return sum(sizes)


def _vector_size(vectors: Relation, name: str) -> int:
    """It must be the same for every item that has a vector."""
    is_whole = "list_bool_and(list_transform(vector, lambda value: coalesce(isfinite(value), false)))"
    found = vectors.database.rows(
        f"""SELECT len(vector), min(id), min(id) FILTER (NOT {is_whole}) FROM {vectors.query}
        WHERE vector IS NOT NULL GROUP BY 1 ORDER BY count(*) DESC, 1"""
    )
    column = f"{vectors.name}: {name!r}"
    if broken := next((id for _, _, id in found if id), None):
        raise UserError(f"{column} has a vector that is not all finite numbers, for the item {broken[:60]!r}")
    for size, item, _ in found[1:2]:
        raise UserError(f"{column} has vectors of {found[0][0]} numbers, and one of {size} for the item {item[:60]!r}")
    return found[0][0] if found else 0


def _mapped(path: Path, dtype: type, rows: int, width: int) -> np.memmap:
    array = np.lib.format.open_memmap(path, "w+", dtype, (rows, width))
    with path.open("r+b") as file:
        shortage.reserve(file, path.stat().st_size)
    return array
