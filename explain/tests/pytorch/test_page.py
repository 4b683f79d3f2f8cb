"""The page, in a real browser."""

import itertools
import os
import pickle
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

MIB = 1 << 20
HOSTILE = "a</script><img src=x onerror=alert(1)><!--"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MAIN = ("train.py", 7, "main")
TORCH = ("/env/site-packages/torch/nn.py", 1, "call")


def event(action, address, mib, *calls):
    frames = [{"filename": file, "line": line, "name": name} for file, line, name in calls]
    return {"action": action, "addr": address, "size": int(mib * MIB), "frames": frames}


def training(steps, weights=100):
    """Weights, and steps of two buffers. One step, three quarters of the way, has a spike."""
    events = [event("alloc", 0, weights, ("load.py", 3, "load"))]
    usual = [(1, 30, TORCH, ("model.py", 1, "forward"), MAIN), (2, 20, TORCH, ("model.py", 2, "forward"), MAIN)]
    plain, spiked = (
        [event(action, *buffer) for action in ("alloc", "free_completed") for buffer in buffers]
        for buffers in (usual, [*usual, (3, 200, (HOSTILE, 9, HOSTILE), MAIN)])
    )
    for step in range(steps):
        events += spiked if step == steps * 3 // 4 else plain
    return events


def dying():
    return [*training(8), event("alloc", 5, 300, MAIN), event("oom", 0, 900, TORCH, ("loss.py", 4, "loss"), MAIN)]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    page, trouble = browser.new_page(), []
    page.set_default_timeout(10_000)
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.endswith("/out.html") or trouble.append(request.url))
    yield page
    page.close()
    assert trouble == []


@pytest.fixture
def snapshot(tmp_path):
    """Writes a snapshot of these devices' events."""
    paths = (tmp_path / f"run{number}.pickle" for number in itertools.count(1))

    def write(*devices, segments=()):
        path = next(paths)
        path.write_bytes(pickle.dumps({"segments": list(segments), "device_traces": list(devices)}))
        return path

    return write


@pytest.fixture
def show(page, tmp_path):
    """Runs the program, opens its page, and gives what it printed, on one line."""

    def run(*arguments):
        command = [os.environ["HIGHWATER"], *arguments, "--html", tmp_path / "out.html"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        page.goto((tmp_path / "out.html").as_uri())
        return " ".join((done.stdout + done.stderr).split())

    return run


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def point(page, across, down):
    page.locator("#timeline").scroll_into_view_if_needed()
    box = page.locator("#timeline").bounding_box()
    return box["x"] + box["width"] * across, box["y"] + box["height"] * down


def frame(page, name):
    return page.locator("#flame").get_by_role("button", name=name)


def tab_to(page, target):
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("(node) => node === document.activeElement"):
            return
    pytest.fail(f"Tab does not reach {target}")


def test_a_million_events_open_at_a_spike_of_one_and_names_stay_text(page, show, snapshot):
    show("explain", snapshot(training(250_000)))
    assert page.inner_text("#moment") == "350.0 MiB live at the peak, event 750,004"
    assert page.inner_text("#range") == "Events 0 to 1,000,003."
    assert texts(page, "#stacks li") == [f"{HOSTILE}:9 in {HOSTILE}", "train.py:7 in main"]
    assert page.locator("img").count() == 0
    top = min(band.bounding_box()["y"] for band in page.locator("#timeline .band").all())
    assert top == pytest.approx(page.locator("#timeline circle").bounding_box()["y"] + 5, abs=2)


def test_the_verdict_is_the_terminals_and_the_failed_request_has_its_stack(page, show, snapshot):
    printed = show("explain", snapshot(dying()))
    sentences = texts(page, "#headline, #findings dd")
    assert len(sentences) >= 5
    assert [sentence for sentence in sentences if sentence not in printed] == []
    assert "Failed request 900.0 MiB" in texts(page, "#figures div")
    page.click("#request summary")
    assert texts(page, "#request li") == ["loss.py:4 in loss", "train.py:7 in main", "1 frame folded"]


def test_sizes_round_as_in_the_terminal(page, show, snapshot):
    sizes = [2304, 2816, 1280.001, 1024 - 2**-20, 1.25, 1023 / MIB]
    printed = show("explain", snapshot(*([event("alloc", 0, mib, MAIN)] for mib in sizes)))
    on_page = [tab.split(" · ")[1] for tab in texts(page, "#views button")]
    assert on_page[:2] == ["2.8 GiB", "2.2 GiB"]
    assert sorted(on_page) == sorted(re.findall(r"peaked at (.*?),", printed))


def test_the_rows_add_up_and_all_can_be_listed(page, show, snapshot):
    show("explain", snapshot([event("alloc", n, n, ("model.py", n, "f")) for n in range(1, 24)]))
    for rows in (13, 23):
        sizes = [float(text.split()[0]) for text in texts(page, "#holders td:nth-child(2)")]
        assert (len(sizes), sum(sizes)) == (rows, 276)
        page.locator("#holders button").last.click()
    assert page.inner_text("#moment").startswith("276.0 MiB")


def test_the_timeline_the_holders_and_the_flame_graph_are_linked(page, show, snapshot):
    show("explain", snapshot(training(1000)))
    widths = [frame(page, name).bounding_box()["width"] for name in ("train.py:7", "all:")]
    assert widths[0] / widths[1] == pytest.approx(250 / 350, abs=0.01)
    frame(page, "model.py:2").click()
    assert texts(page, "#holders [aria-pressed=true]") == texts(page, "#legend button:not(.dim)") == ["model.py:2"]
    assert frame(page, "load.py").count() == 0
    frame(page, "all:").click()
    page.mouse.click(*point(page, 0.3, 0.85))
    assert page.inner_text("#moment").startswith("150.0 MiB live at event")
    assert page.inner_text("#chosen") == "Stacks of load.py:3"
    assert page.locator("#flame button:not(.dim)").count() == 2


def test_the_timeline_has_round_ticks_values_a_peak_and_one_reserved_line(page, show, snapshot):
    events = training(1000)
    events[:0] = [event("segment_alloc", 0, 200)]
    events[2000:2000] = [event("segment_alloc", 1 << 40, 200)]
    segments = [{"device": 0, "address": at, "total_size": 200 * MIB, "blocks": []} for at in (0, 1 << 40)]
    show("explain", snapshot(events, segments=segments))
    labels = page.locator("#timeline text").all_text_contents()
    assert {"100 MiB", "400 MiB", "1,000", "4,000", "peak 350.0 MiB"} <= set(labels)
    assert page.get_attribute("#timeline .curve", "d").count("M") == 1
    page.mouse.move(*point(page, 0.2, 0.5))
    assert re.match(r"reserved by PyTorch 200.0 MiB Live at event \d+ 150.0 MiB", texts(page, "#tip")[0])
    page.mouse.down()
    page.mouse.move(*point(page, 0.3, 0.5))
    page.mouse.up()
    first, last = (int(word.replace(",", "")) for word in page.inner_text("#range").rstrip(".").split()[1::2])
    assert 500 < first < last < 1200


def test_the_axis_has_the_steps(page, show, snapshot):
    path = snapshot([it | {"time_us": time} for time, it in enumerate(training(4))])
    marks = [{"name": f"ProfilerStep#{n}", "stage": "START", "time_us": 1 + 4 * n, "device": 0} for n in range(4)]
    path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes()) | {"external_annotations": marks}))
    show("explain", path)
    assert page.locator("#timeline .step").all_text_contents() == ["step 1", "step 2", "step 3", "step 4"]
    assert page.inner_text("#moment").endswith("in step 4")


def test_keys_reach_everything_and_the_zoom_the_drill_and_the_holder_stay(page, show, snapshot):
    show("explain", snapshot(training(1000)))
    tab_to(page, page.locator("#timeline"))
    page.keyboard.type("++")
    assert page.inner_text("#range") == "Events 2,504 to 3,505."
    tab_to(page, page.locator("#stacks summary"))
    tab_to(page, frame(page, "model.py:1"))
    page.keyboard.press("Enter")
    expect(frame(page, "model.py:1")).to_be_focused()
    page.press("#timeline", "ArrowLeft")
    page.press("#unfold", "Space")
    assert page.inner_text("#moment") == "150.0 MiB live at event 3,003"
    assert page.inner_text("#range") == "Events 2,504 to 3,505."
    assert texts(page, "#stacks li") == ["torch/nn.py:1 in call", "model.py:1 in forward", "train.py:7 in main"]
    assert [frame(page, name).count() for name in ("nn.py", "model.py:2")] == [1, 0]


def deep():
    """One line of a notebook that allocates through nine long paths."""
    cell = ("<ipython-input-3-ab>", 2, "<module>")
    kernel = [(f"/env/site-packages/{name}/run.py", 1, "run") for name in ("IPython", "ipykernel", "tornado")]
    paths = [f"/env/site-packages/peft/{'folder/' * 20}layer{n}.py" for n in range(9)]
    return [event("alloc", n, 10, (path, 5, "forward"), cell, *kernel) for n, path in enumerate(paths)]


def test_deep_stacks_are_folded_keep_their_ends_and_can_all_be_listed(page, show, snapshot):
    show("explain", snapshot(deep()))
    assert frame(page, "ipykernel").count() == 0
    page.click("#stacks > button")
    assert [text[-22:] for text in texts(page, "#stacks summary")] == [f"layer{n}.py:5 in forward" for n in range(9)]
    box, label = (it.bounding_box() for it in (frame(page, "layer4"), frame(page, "layer4").locator("bdi")))
    assert label["x"] < box["x"] < label["x"] + label["width"] <= box["x"] + box["width"]
    page.check("#unfold")
    assert frame(page, "ipykernel").count() == 1


def test_the_deepest_stack_is_drawn(page, show, snapshot):
    show("explain", snapshot([event("alloc", 0, 1, *[MAIN] * 4096)]))
    assert page.locator("#flame button").count() == 4097


@pytest.mark.parametrize("verb", ["explain", "replay", "compare"])
def test_nothing_is_cut_off_on_a_phone(page, show, snapshot, verb):
    path = snapshot([*dying()[:-1], *(it | {"addr": it["addr"] + 10} for it in deep()), dying()[-1]], training(4))
    show(*{"replay": [verb, path, "--limit", "1GiB"], "compare": ["explain", path, path]}.get(verb, [verb, path]))
    page.set_viewport_size({"width": 375, "height": 700})
    outside = """() => [...document.querySelectorAll("body :not(bdi, #flame button *)")].filter((node) => {
        const { left, right } = node.getBoundingClientRect();
        return left < 0 || right > 375;
    }).length === 0"""
    page.wait_for_timeout(300)
    assert page.evaluate(outside)


def test_the_axes_follow_a_switch_to_dark(page, show, snapshot):
    show("explain", snapshot(training(4)))
    for scheme, sign in [("light", -1), ("dark", 1)]:
        page.emulate_media(color_scheme=scheme)
        ink = page.locator("#timeline text").first.evaluate("(node) => getComputedStyle(node).fill")
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert sign * (int(ink.split(",")[1]) - int(paper.split(",")[1])) > 120


def test_the_device_that_failed_is_marked_and_a_line_keeps_its_colour(page, show, snapshot):
    show("explain", snapshot(training(4, weights=1), dying()))
    assert texts(page, "#views button") == ["Device 1 · out of memory", "Device 0 · 251.0 MiB"]
    swatch = page.locator("#legend button", has_text="load.py").locator(".swatch")
    colour = swatch.get_attribute("style")
    page.click("text=Device 0 ·")
    assert (swatch.get_attribute("style"), page.is_visible("#to-failure")) == (colour, False)


def test_one_moment_has_no_dead_controls_and_nothing_has_a_sentence(page, show, snapshot):
    block = {"size": MIB, "requested_size": MIB, "state": "active_allocated", "frames": []}
    show("explain", snapshot(segments=[{"device": 0, "address": 0, "total_size": MIB, "blocks": [block]}]))
    assert page.inner_text("#moment") == "1.0 MiB live"
    assert texts(page, "#figures div")[0] == "Peak ≥ 1.0 MiB"
    assert page.locator(":is(button, input, select, svg):visible").count() == 1
    show("explain", snapshot())
    assert page.inner_text("#headline") == "The recording shows no use of memory."
    assert page.locator(":is(button, input, select, svg, h2):visible").count() == 0


@pytest.mark.parametrize(("limit", "verdict"), [("1GiB", "It does not fit"), ("2GiB", "What was recorded fits")])
def test_a_replay_of_a_job_that_died_has_the_terminals_verdict(page, show, snapshot, limit, verdict):
    printed = show("replay", snapshot(dying()), "--limit", limit)
    assert page.inner_text("#headline").startswith(verdict)
    [caveat] = [text for text in texts(page, "#findings dd") if text.startswith("The recording ran out")]
    assert f"{page.inner_text('#headline')} {caveat}" in printed
    labels = page.locator("#timeline .label").all_text_contents()
    assert ({"limit 1.0 GiB", "the replay stops"} <= set(labels)) == (limit == "1GiB")
    assert page.locator("#timeline .pool").bounding_box()["width"] > 1000


def test_a_csv_has_its_tags_its_lines_and_its_warnings(page, show, tmp_path):
    rows = ["free,9,,,", "allocate,1,4096,weights,a.py:1", "", "allocate,2,2048,cache,a.py:1", "free,1,4096,,"]
    (tmp_path / "t.csv").write_text("\n".join(["Action,Pointer,Size,Tag,Location", *rows]))
    printed = show("replay", tmp_path / "t.csv")
    [warning] = re.findall(r"In reading, (.*)\.$", "\n".join(texts(page, "#findings dd")), re.MULTILINE)
    assert warning in printed
    page.select_option("#grouping", "tag")
    assert texts(page, "#buffers tr")[1:] == ["weights 4.0 KiB line 3 line 6", "cache 2.0 KiB line 5 never"]


def test_two_runs_are_compared(page, show, snapshot):
    show("explain", snapshot(training(4)), snapshot(training(8, weights=40)))
    assert page.inner_text("#change") == "Device 0 peaked 60.0 MiB lower in the second run, at 290.0 MiB."
    assert texts(page, "#changed-holders tr")[1:] == ["load.py:3 100.0 MiB 40.0 MiB -60.0 MiB"]
    assert "live in run1.pickle" in page.inner_text("#legend")
    page.click("#views >> text=run1.pickle")
    assert page.inner_text("#moment").startswith("350.0 MiB")
