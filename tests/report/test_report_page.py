import os
import re
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest
import torch
from support import ROOT, on_ranks, popshift, small_log, train

import distrib
from distrib.errors import UserError
from distrib.evaluation.shift import shifted_ndcg
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.report import measure
from distrib.report.candidates import Candidate, candidates_of
from distrib.report.scope import Scope
from distrib.runs.run import Run

MARKUP_NAME = "<img src=x onerror=alert(1)>&amp;{{7*7}}"
MARKUP_ID = "</table><script>alert(1)</script>"
GOOD = ["method=invcf", "train.epochs=6", "select.default_dial=0.25", "refit=false", "method.dim=16"]
CPU = World(torch.device("cpu"))


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Runs on a log whose item ids are markup. One has learned the planted tastes, and one has hardly started."""
    folder = tmp_path_factory.mktemp("report")
    log = pd.read_parquet(small_log(folder / "log.parquet"))
    log.assign(item_id=MARKUP_ID + log.item_id).to_parquet(folder / "log.parquet")
    popshift("prepare", f"input={folder / 'log.parquet'}", f"out={folder / 'dataset'}")
    train(folder / "dataset", folder / "good", *GOOD)
    train(folder / "dataset", folder / MARKUP_NAME, "method=tide", "train.epochs=1", "refit=false", "method.dim=16")
    popshift("recommend", f"run={folder / 'good'}", f"out={folder / 'same.parquet'}", "exclude=[train,valid]")
    lists = pd.read_parquet(folder / "same.parquet")
    lists[lists["rank"] > 15].to_parquet(folder / "worse.parquet")
    return folder


@pytest.fixture(scope="module")
def arguments(work):
    return [f"runs=[{work / MARKUP_NAME},{work / 'good'}]", f"recommendations=[{work / 'worse.parquet'}]", "device=cpu"]


@pytest.fixture(scope="module")
def page(work, arguments):
    popshift("report", *arguments, f"out={work / 'page.html'}")
    return work / "page.html"


def report(folder, *arguments):
    popshift("report", *arguments, "device=cpu", f"out={folder / 'out.html'}")
    return (folder / "out.html").read_text()


def headline(html):
    return re.search("<h1>(.*)</h1>", html)[1]


def test_the_figures_are_those_of_evaluate(work):
    dataset, (candidate, popular) = candidates_of([Run(work / "good")], [], None)
    scope, (run,) = Scope(dataset, "test", 20, 100_000), candidate.runs
    found = measure.measure(candidate, scope, [-1], CPU)
    for split, scores in found.splits.items():
        assert scores.metrics == run.metrics[split]
        assert scores.ndcg[0].mean().ends == pytest.approx(run.metrics[split]["intervals"]["ndcg@20"])
    ranker = Ranker(run.scorer("before", CPU)).dialed(run.dial)
    shifted = shifted_ndcg(ranker, scope.truths["test"], scope.users["test"], measure.FLATTENING)
    assert [each.value for each in found.splits["test"].ndcg.values()] == pytest.approx(shifted)
    niche = distrib.evaluate(run.path, popularity=-1)["valid"]["ndcg@20"]
    assert [point.logged.value for point in found.dial] == pytest.approx([niche, run.metrics["valid"]["ndcg@20"]])
    baseline = measure.measure(popular, scope, [], CPU).splits["test"].ndcg[0].value
    assert baseline == pytest.approx(run.metrics["popular"]["test"]["ndcg@20"])


def test_the_first_screen_has_the_lift_the_hits_the_periods_and_examples(work, page):
    metrics, screen = Run(work / "good").metrics, page.read_text().partition("</header>")[0]
    lift, hits = metrics["lift"]["test"], round(100 * metrics["test"]["hit_ratio@20"], 1)
    assert f"<b>{lift['value']:+.1%}</b>" in screen and "{:+.1%} to {:+.1%}".format(*lift["interval"]) in screen
    assert f"Of every 100 users, {hits:g} went on" in screen and "It is ahead in 4 of 4 periods" in screen
    assert len(re.findall(r">2024-0[23]-\d\d<", screen)) == 3 and screen.count("List of good") == 3


def test_seeds_are_repeats(work, tmp_path):
    runs = [Run(work / "good"), train(work / "dataset", tmp_path / "=again", *GOOD, "seed=1")]
    html = report(tmp_path, f"runs=[{runs[0].path},{runs[1].path}]")
    assert headline(html) == "Ship invcf (2 seeds)" and "corrected for 1 comparison " in html
    row = pd.read_csv(tmp_path / "out.scores.csv").set_index(["candidate", "split"]).loc["invcf (2 seeds)", "test"]
    scores = pd.Series([run.metrics["test"]["ndcg@20"] for run in runs])
    assert list(row[["seeds", "ndcg@20", "ndcg@20_spread"]]) == pytest.approx([2, scores.mean(), scores.std()])
    report(tmp_path, f"runs=[{runs[1].path}]", "overwrite=true")
    assert '"\'=again","test"' in (tmp_path / "out.scores.csv").read_text()


def test_updates_show_their_chain_of_nights(work, tmp_path):
    rows = pd.read_parquet(work / "log.parquet").assign(rating=5.0)
    runs = [work / "good"]
    for night in (1, 2, 3):
        # The same tastes, among items that these users mostly lack.
        day = rows.sample(600, random_state=night).assign(timestamp=rows.timestamp.max() + night * 86_400)
        day["user_id"] = "u" + ((day.user_id.str[1:].astype(int) + 5 * night) % 400).astype(str)
        runs.append(distrib.update(runs[-1], day, tmp_path / f"night{night}", device="cpu").path)
    # The first run never learnt its test rows, so its night is stale, and counts neither here nor in the gate.
    assert [Run(run).metrics["lift"]["nights"] for run in runs[1:]] == [0, 1, 2]
    html = report(tmp_path, f"runs=[{runs[3]},{runs[1]}]")
    assert headline(html) == "Ship invcf" and "It is ahead in 2 of 2 periods" in html and ">2024-03-12<" in html
    nights = pd.read_csv(tmp_path / "out.scores.csv").query("candidate == 'invcf'")
    assert list(nights["ndcg@20"]) == pytest.approx(
        [Run(run).metrics["before"]["invcf"]["ndcg@20"] for run in runs[1:]]
    )
    with pytest.raises(UserError, match="is no update"):
        report(tmp_path, f"runs=[{runs[0]},{runs[1]}]", "overwrite=true")


def test_a_stale_test_is_never_ranked(tmp_path):
    old = shutil.copytree(ROOT / "tests" / "formats" / "1" / "finished", tmp_path / "old")
    shutil.copytree(ROOT / "tests" / "formats" / "1" / "dataset", old / "dataset")
    html = report(tmp_path, f"runs=[{old}]")
    assert "on the valid split" in html and "a whole period stale" in html
    assert set(pd.read_csv(tmp_path / "out.scores.csv").split) == {"valid"}
    with pytest.raises(UserError, match="cannot be ranked against lists"):
        report(tmp_path, f"runs=[{old}]", f"recommendations=[{ROOT / 'tests/formats/1/lists.csv'}]", "overwrite=true")


def test_the_run_that_learned_is_shipped(page):
    html = page.read_text()
    assert headline(html) == "Ship good"
    assert "on the test split" in html and "corrected for 6 comparisons" in html
    for title in ("Preference against popularity vectors", "Rating against q", "How long the top items last"):
        assert title in html


def test_a_run_cannot_be_told_from_its_own_lists(work, tmp_path):
    html = report(tmp_path, f"runs=[{work / 'good'}]", f"recommendations=[{work / 'same.parquet'}]", "max_users=150")
    assert headline(html) == "Ship good or same.parquet"
    assert "The data cannot tell it from same.parquet." in html and "test is scored on a fixed sample of 150 of" in html


@pytest.mark.parametrize(("file", "verdict"), [("worse", "popular beats worse.parquet"), ("same", "Ship same.parquet")])
def test_lists_alone_compete_with_popular(work, tmp_path, file, verdict):
    html = report(tmp_path, f"data={work / 'dataset'}", f"recommendations=[{work / file}.parquet]")
    assert headline(html) == verdict


def given_dataset(folder, **splits):
    (folder / "log").mkdir(parents=True)
    for name, rows in splits.items():
        (folder / "log" / f"{name}.csv").write_text("\n".join(["user_id,item_id", *rows.split()]) + "\n")
    popshift("prepare", f"input={folder / 'log'}", "split=given", f"out={folder / 'dataset'}")
    return folder / "dataset"


def test_the_verdict_averages_the_test_sets_and_says_where_they_disagree(tmp_path):
    def everyone(item, count=40):
        return " ".join(f"u{user},{item}" for user in range(count))

    splits = {"train": "x,a y,a x,b", "valid": "y,b", "test_gamma10": everyone("a", 20), "test_gamma2": everyone("b")}
    data = given_dataset(tmp_path, **splits)
    (tmp_path / "b.csv").write_text("user_id,item_id,rank\n" + everyone("b,1").replace(" ", "\n"))
    arguments = [f"data={data}", f"recommendations=[{tmp_path / 'b.csv'}]"]
    html = report(tmp_path, *arguments)
    # popular lists a and then b: the mean of 1 and 1 / log2(3).
    assert headline(html) == "popular beats b.csv" and "0.8155" in html and "−38.7%" in html and "over 40 users" in html
    assert "on test_gamma2, b.csv beats popular" in html
    assert headline(report(tmp_path, *arguments, "split=test_gamma2", "overwrite=true")) == "Ship b.csv"


def test_with_split_valid_the_test_rows_change_nothing_but_the_footer(tmp_path):
    pages = []
    for name, test in [("one", "x,c y,d"), ("other", "x,d y,c z,a")]:
        data = given_dataset(tmp_path / name, train="x,a y,a x,b z,c z,d", valid="y,b", test=test)
        run = train(data, tmp_path / name / "run", "method=popular")
        pages.append(report(tmp_path / name, f"runs=[{run.path}]", "split=valid").partition("<footer>")[0])
    assert pages[0] == pages[1]
    assert headline(pages[0]) == "There is nothing to compare run with" and not re.search(r"\bnan\b", pages[0])


def test_runs_from_different_datasets_are_refused(work, dataset, tmp_path):
    other = train(dataset, tmp_path / "other", "method=popular")
    with pytest.raises(UserError, match=f"different datasets .*{dataset.fingerprint[:12]}"):
        report(tmp_path, f"runs=[{work / 'good'},{other.path}]")
    with pytest.raises(UserError, match="different datasets"):
        report(tmp_path, f"runs=[{work / 'good'}]", f"data={dataset.path}")
    assert not (tmp_path / "out.html").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("runs=[]", "give runs="),
        ("runs=[good,./good]", "named twice"),
        ("runs=[good,]", "empty entry"),
        ("runs=[dataset]", "not a popshift run"),
        ("runs=[good] split=train", "not one of valid, test"),
        ("runs=[good] recommendations=[absent.csv]", "does not exist"),
        ("runs=[good] out=page.html", "already holds"),
        ("runs=[good] out=page.pdf", "must end in .html"),
        ("data=dataset recommendations=[same.parquet] out=new.svg", "only a trained run"),
    ],
)
def test_mistakes(work, page, monkeypatch, given, message):
    monkeypatch.chdir(work)
    with pytest.raises(UserError, match=message):
        popshift("report", "out=new.html", *given.split())
    assert not list(work.glob("*new*"))


def test_names_are_as_short_as_tells_them_apart(work, tmp_path):
    paths = [tmp_path / "a" / "run", tmp_path / "b" / "run", tmp_path / "c" / "popular"]
    for path in paths:
        shutil.copytree(work / "good", path)
    _, candidates = candidates_of(list(map(Run, paths)), [], None)
    assert [each.name for each in candidates] == ["a/run", "b/run", "c/popular", "popular"]
    assert candidates[-1] == Candidate("popular")


def test_the_dial_alone_is_a_small_svg_file(work, tmp_path):
    popshift("report", f"runs=[{work / MARKUP_NAME}]", "device=cpu", f"out={tmp_path / 'dial.svg'}")
    root = ElementTree.parse(tmp_path / "dial.svg").getroot()
    assert root.tag == "{http://www.w3.org/2000/svg}svg" and MARKUP_NAME in root.itertext()
    assert (tmp_path / "dial.svg").stat().st_size < 10_000


def test_two_ranks_write_what_one_does(work, arguments, page, tmp_path):
    lists = ["evaluate", f"data={work / 'dataset'}", f"recommendations={work / 'worse.parquet'}", "device=cpu"]
    commands = [
        ["report", *arguments, f"out={tmp_path / 'page.html'}"],
        [*lists, f"out={tmp_path / 'two.json'}"],
        ["report", *arguments, f"recommendations=[{work / 'log.parquet'}]", f"out={tmp_path / 'bad.html'}"],
    ]
    errors = on_ranks(2, commands)
    assert errors[:2] == [None, None] and "rank or score" in errors[2]
    assert (tmp_path / "page.html").read_text() == page.read_text()
    popshift(*lists, f"out={tmp_path / 'one.json'}")
    assert (tmp_path / "two.json").read_text() == (tmp_path / "one.json").read_text()


def test_in_chromium(page):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        # Without the page's own policy, so that this tests the escaping and not the second line of defence.
        tab, events = browser.new_page(offline=True, bypass_csp=True), []
        tab.set_default_timeout(180_000)
        tab.on("request", lambda request: events.append(request.url))
        tab.on("console", lambda message: events.append(message.text))
        tab.on("dialog", lambda dialog: (events.append("dialog"), dialog.dismiss()))
        tab.goto(page.as_uri())
        assert MARKUP_NAME in tab.inner_text("#statistics") and MARKUP_ID in tab.inner_text("#verdict")
        assert tab.locator("script, img, iframe").count() == 0 and tab.locator("figure > svg").count() == 16
        for width in (1200, 340):
            tab.set_viewport_size({"width": width, "height": 700})
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            assert tab.locator("h1").bounding_box()["y"] < 150
            assert tab.evaluate(TEXT_OUTSIDE_ITS_CARD) == []
        tab.click("nav >> text=The popularity dial")
        assert abs(tab.locator("#dial").bounding_box()["y"]) < 2
        assert events == [page.as_uri()]


TEXT_OUTSIDE_ITS_CARD = """[...document.querySelectorAll("svg text, .legend li")].filter(text => {
    const own = text.getBoundingClientRect(), card = text.closest("figure").getBoundingClientRect();
    return own.left < card.left || own.right > card.right || own.top < card.top || own.bottom > card.bottom;
}).map(text => text.textContent)"""
