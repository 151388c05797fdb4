"""Users' text stays text, in the file and in a browser."""

import json
import os
import shutil
from xml.etree import ElementTree

import pytest
import safetensors
import safetensors.numpy
from playwright.sync_api import sync_playwright

from pbbackend._runfolder.status import State, Status, write_status

MARKUP = "\"'><script>document.title='ran'</script><img src=x onerror=alert(1)> {{ 7*7 }} $\\frac{$ &amp; 猫"
ODD = "\x00\x1b[31m\r\u202e\u200f"
SPELT = r"\x00\x1b[31m\r\u202e\u200f"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture
def awkward(folder, log_line):
    """A run with such text in every place that takes a user's."""
    text = MARKUP + ODD
    logged = log_line(f"{text}\ud800", file=text.replace("/", ""), worker=text, exception=f"</pre></details>{text}")
    (folder / "log.jsonl").write_text(logged)
    write_status(folder, Status(State.FAILED, text))
    (folder / "summary.json").unlink()
    metrics = folder / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"inputs"', json.dumps(text)))
    config = json.loads((folder / "config.json").read_text())
    config["model"]["args"], config["tracking"]["mlflow"] = {text: text}, "https://me:secret@tracker.invalid"
    (folder / "config.json").write_text(json.dumps(config))
    labels = folder / "labels.safetensors"
    with safetensors.safe_open(labels, "numpy") as file:
        info = json.loads(file.metadata()["pbbackend"]) | {"names": [f"<b>$\\frac{{$ 猫{ODD}\ud800"] * 10}
    labels.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(labels), {"pbbackend": json.dumps(info)}))
    return folder.rename(folder.with_name("<script>$x^$\n\udcff\u202e"))


def test_users_text_is_shown_as_it_is_with_controls_spelt_out(awkward, pair, report):
    page = report(awkward, pair[1])
    shown = MARKUP + SPELT
    assert page.texts("runs", ".//h3")[0] == r"<script>$x^$\n\udcff\u202e"
    assert page.texts("runs", ".//pre") == [shown]
    assert page.texts("problems", ".//pre")[:2] == [rf"{shown}\ud800", f"</pre></details>{shown}"]
    assert page.texts("images", ".//h4/bdi")[0] == shown
    assert page.texts("labels", ".//li")[0] == rf"<b>$\frac{{$ 猫{SPELT}\ud800"
    assert [f"model.args.{shown}", shown, "\N{EN DASH}"] in page.rows("differences")
    assert page.root.findall(".//script") == []
    source = page.path.read_bytes().decode()
    assert not set(ODD[:2] + ODD[-3:]) & set(source)
    assert "secret" not in source
    assert "https://me:***@tracker.invalid" in page.text("differences")


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="there is no chromium on PATH")
def test_in_chromium_no_script_runs_no_request_leaves_and_every_image_decodes(awkward, pair, report):
    assert CHROMIUM, "CI must install Chromium"
    path = report(awkward, pair[1]).path
    requests, complaints = [], []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri())
        assert page.title().startswith("2 runs compared")
        assert page.locator("script, [onerror]").count() == 0
        assert page.locator(".reason").inner_text() == MARKUP + SPELT
        widths = page.evaluate("Promise.all([...document.images].map(i => i.decode().then(() => i.naturalWidth)))")
        assert len(widths) == 6 + 2 + 2 + 2 + 2 + 2
        assert min(widths) > 0
        for width in 1280, 360:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert complaints == []
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]

        with page.expect_download() as download:
            page.locator("#learning a", has_text="SVG").first.click()
        saved = ElementTree.parse(download.value.path())
        assert r"<script>$x^$\n\udcff\u202e" in [each.text for each in saved.findall(".//{*}text")]

        # The policy would hold even if markup did get in.
        refused = page.evaluate("""new Promise(resolve => {
            const directives = new Set();
            document.addEventListener("securitypolicyviolation", event => {
                if (directives.add(event.effectiveDirective).size == 2) resolve([...directives].sort());
            });
            document.body.append(Object.assign(document.createElement("script"), {text: "document.title = 'ran'"}));
            document.body.append(Object.assign(new Image(), {src: "beside.png"}));
        })""")
        assert refused == ["img-src", "script-src-elem"]
        assert page.title() != "ran"
