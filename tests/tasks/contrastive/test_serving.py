"""`samestep serve`, in a process of its own on loopback."""

import base64
import csv
import http.client
import io
import json
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import samestep
from samestep.cli import main
from samestep.tasks.contrastive.index import Index
from samestep.tasks.contrastive.serving.batching import Batcher
from samestep.tasks.contrastive.serving.guards import Hosts
from samestep.utils.errors import UserError
from tests.support import processes
from tests.support.commands import RELEASED

RUN = RELEASED / "contrastive/run"
MARKUP = "<img src=x onerror=\"document.title='ran'\"> <b>red</b>"


@contextmanager
def serving(*words):
    """Gives the port."""
    job = processes.samestep("serve", RUN, *words, "--port", 0)
    try:
        while not (address := re.search(r"http://127.0.0.1:(\d+)", job.output)):
            assert job.running, job.output
            time.sleep(0.02)
        yield int(address[1])
        assert ask(int(address[1]), "/about").status == 200
    finally:
        job.send(signal.SIGTERM)
    assert "Traceback" not in job.finish()


def ask(port, path, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        content = response.read()
    parsed = json.loads(content) if response.headers["content-type"] == "application/json" else None
    return SimpleNamespace(status=response.status, content=content, json=parsed, headers=response.headers)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = shutil.copytree(RELEASED / "contrastive/data/pictures", tmp_path_factory.mktemp("served") / "shop")
    paths = sorted(folder.glob("*.png"))
    rows = [(path.name, text, f"sku-{path.stem}") for path in paths for text in (MARKUP, f"picture {path.stem}")]
    with (folder / "shop.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file_name", "text", "sku"), *rows])
    model = samestep.load(RUN)
    with serving(folder / "shop.csv", "--max_request_mb", 1) as port:
        yield SimpleNamespace(port=port, paths=paths, model=model, vectors=model.encode_images(paths))


def assert_nearest(shop, results, query, skipped=0):
    best = (shop.vectors @ query).topk(len(results) + skipped)
    assert [each["row"]["file_name"] for each in results] == [shop.paths[at].name for at in best.indices[skipped:]]
    assert [each["score"] for each in results] == pytest.approx(best.values[skipped:].tolist(), abs=1e-5)


def test_search_by_a_text_an_upload_and_a_result(shop):
    results = ask(shop.port, "/search?q=a+red+ellipse&top=4").json["results"]
    assert_nearest(shop, results, shop.model.encode_texts("a red ellipse")[0])
    assert len(results) == 4 and results[0]["row"]["text"] == MARKUP and len(results[0]["other_rows"]) == 1
    assert set(results[0]["row"]) == {"file_name", "text", "sku"}
    data = shop.paths[3].read_bytes()
    assert_nearest(shop, ask(shop.port, "/search", data).json["results"], shop.vectors[3])
    form = b'--cut\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + data + b"\r\n--cut--\r\n"
    uploaded = ask(shop.port, "/search", form, **{"Content-Type": "multipart/form-data; boundary=cut"})
    assert_nearest(shop, uploaded.json["results"], shop.vectors[3])
    assert_nearest(shop, ask(shop.port, "/search?like=3").json["results"], shop.vectors[3], skipped=1)
    shown = Image.open(io.BytesIO(ask(shop.port, "/" + results[0]["image"]).content))
    assert np.abs(np.asarray(shown, int) - Image.open(shop.paths[results[0]["id"]])).mean() < 12
    assert sorted(each["id"] for each in ask(shop.port, "/items?top=999").json["results"]) == [*range(len(shop.paths))]


def test_openais_client_gets_the_models_vectors(shop):
    from openai import BadRequestError, OpenAI

    encoded = base64.b64encode(shop.paths[0].read_bytes()).decode()
    inputs = ["red", f"data:image/png;base64,{encoded}", {"image": encoded}, {"text": "a blue ellipse"}]
    expected = torch.cat(
        [shop.model.encode_texts("red"), shop.vectors[[0, 0]], shop.model.encode_texts("a blue ellipse")]
    )
    with OpenAI(base_url=f"http://127.0.0.1:{shop.port}/v1", api_key="none") as client:
        for settings in ({}, {"encoding_format": "float"}):
            answer = client.embeddings.create(model=client.models.list().data[0].id, input=inputs, **settings)
            np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
        assert answer.usage.total_tokens == sum(map(len, shop.model.tokenizer(["red", "a blue ellipse"]).input_ids))
        with pytest.raises(BadRequestError, match="Matryoshka"):
            client.embeddings.create(model="any", input="red", dimensions=2)
        good, bad = client.embeddings.create(model="any", input=["red", {"image": "AAAA"}]).data
    assert len(good.embedding) == shop.model.width and bad.embedding is None and "input[1]" in bad.error


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/search", None, 400, "q=TEXT"),
        ("/search?q=+", None, 400, "empty"),
        ("/search?q=red&top=0", None, 400, "top"),
        ("/search?q=%E7%8C%AB%E7%8C%AB", None, 400, "cannot read the text"),
        ("/search?like=-1", None, 404, "no item"),
        ("/search", b"no picture", 400, "not an image"),
        ("/search", bytes(3 << 20), 413, "--max_request_mb"),
        ("/search", iter([bytes(1 << 19)] * 6), 413, "--max_request_mb"),
        ("/image/999", None, 404, "no item"),
        ("/image/../shop.csv", None, 404, "Not Found"),
        ("/docs", None, 404, "Not Found"),
        ("/v1/embeddings", b"{", 400, "JSON"),
        ("/v1/embeddings", {"model": "any"}, 400, "input"),
        ("/v1/embeddings", {"input": []}, 400, "0 items"),
        ("/v1/embeddings", {"input": [[1, 2]]}, 400, "token ids"),
        ("/v1/embeddings", {"input": {"image": "AAAA"}}, 400, "input[0]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_message(path, body, status, message, shop):
    answer = ask(shop.port, path, body)
    assert answer.status == status and message in answer.json["error"]["message"]


def test_a_small_file_of_a_huge_image_a_url_and_a_path_are_refused(shop):
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    assert "limit" in ask(shop.port, "/search", huge.getvalue()).json["error"]["message"]
    for image, message in ((f"http://127.0.0.1:{shop.port}/image/0", "fetches none"), (shop.paths[0], "not base64")):
        assert message in ask(shop.port, "/v1/embeddings", {"input": {"image": str(image)}}).json["error"]["message"]


def test_other_names_and_other_pages_are_refused(shop):
    own = f"localhost:{shop.port}"
    assert ask(shop.port, "/", Host=own, Origin=f"http://{own}").status == 200
    assert "default-src 'self'" in ask(shop.port, "/").headers["content-security-policy"]
    for name in ("other.example", "localhost.other.example", "localhost:1@other.example", "192.0.2.1", ""):
        assert ask(shop.port, "/search?q=red", Host=name).status == 400
    assert ask(shop.port, "/search?q=red", Origin="http://other.example").status == 403
    everywhere = Hosts.of("0.0.0.0", "0.0.0.0", ["Photos.example"])
    names = ("192.0.2.1:80", "[2001:db8::1]", "photos.example:443", "other.example")
    assert list(map(everywhere.allows, names)) == [True, True, True, False]
    assert not everywhere.allows_origin("http://192.0.2.7", "192.0.2.1")


def test_concurrent_requests_get_their_own_answers_among_unreadable_ones(shop):
    def search(number):
        return ask(shop.port, "/search?top=3", shop.paths[number].read_bytes()[: None if number % 4 else 60])

    with ThreadPoolExecutor(16) as pool:
        for number, answer in enumerate(pool.map(search, range(16))):
            assert answer.status == (200 if number % 4 else 400)
            if number % 4:
                assert_nearest(shop, answer.json["results"], shop.vectors[number])


def test_what_waits_is_one_batch_and_a_fault_stays_with_its_query(monkeypatch):
    model, sizes, entered, released = samestep.load(RUN), [], threading.Event(), threading.Event()
    encode, texts = model.encode_texts, ["red", "blue", "green", "a very red ellipse"]

    def slow(some):
        sizes.append(len(some))
        entered.set()
        released.wait()
        return encode(some)

    monkeypatch.setattr(model, "encode_texts", slow)
    with closing(Batcher(model, Index.of(encode(texts), pa.table({})), 64)) as batcher:
        batcher.submit("first")
        entered.wait()
        futures = [batcher.submit(text, top=1) for text in (*texts, "猫猫")]
        released.set()
        assert [each.result().nearest[0][1] for each in futures[:4]] == [0, 1, 2, 3]
        assert isinstance(futures[4].exception(), UserError)
    assert sizes[:2] == [1, 5]


def test_an_index_is_served_and_a_file_that_is_no_image_is_not(tmp_path):
    folder = shutil.copytree(RELEASED / "contrastive/data/pictures", tmp_path / "photos")
    main(["embed", str(RUN), str(folder / "000.png"), str(folder / "001.png"), "--out", str(tmp_path / "i.parquet")])
    (folder / "001.png").write_text("a secret")
    with serving(tmp_path / "i.parquet") as port:
        assert [ask(port, f"/image/{item}").status for item in (0, 1)] == [200, 404]
        busy = processes.samestep("serve", RUN, folder, "--port", port)
        assert busy.wait() == [2] and f"--port {port} cannot be used" in busy.output


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_in_a_browser(width, shop):
    from playwright.sync_api import expect, sync_playwright

    def assert_first(path):
        expect(page.locator(".card .name").first).to_have_text(path.name)
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    address, requested, errors = f"http://127.0.0.1:{shop.port}/", [], []
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        expect(page.locator(".card")).to_have_count(len(shop.paths))
        page.fill("#text", "a red ellipse")
        page.press("#text", "Enter")
        best = int((shop.vectors @ shop.model.encode_texts("a red ellipse")[0]).argmax())
        expect(page.locator("#title")).to_contain_text("a red ellipse")
        assert_first(shop.paths[best])
        expect(page.locator(".caption").first).to_have_text(MARKUP)

        page.locator(".card").first.click()
        expect(page.locator("#subject dl")).to_contain_text(f"sku-{shop.paths[best].stem}")
        assert_first(shop.paths[(shop.vectors @ shop.vectors[best]).topk(2).indices[1]])
        page.go_back()
        assert_first(shop.paths[best])

        drop = """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "mine.png"));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
        }"""
        page.evaluate(drop, list(shop.paths[7].read_bytes()))
        expect(page.locator("#subject")).to_contain_text("mine.png")
        assert_first(shop.paths[7])
        page.set_input_files("#file", shop.paths[0].with_name("shop.csv"))
        expect(page.locator("#error")).to_contain_text("not an image")
        assert page.title() == "shop.csv · samestep" and not page.locator("main b").count()
    assert not errors and all(url.removeprefix("blob:").startswith(address) for url in requested)
