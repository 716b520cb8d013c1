"""Finding a checkpoint behind each kind of URL, and keeping secrets."""

import base64
import json
import shutil
import subprocess

import pytest
from checkpoints import INDEX, assert_mentions, weights, write_json, write_sharded
from harness import Fst, summary, write_safetensors
from saving import files, write_model
from servers import COMMIT, KEY_ID, NOWHERE, SECRET, Reply, Unruly, minio


@pytest.fixture(params=["s3", "hf", "http"])
def top(request, server):
    return {"s3": "s3://bucket", "hf": "hf://org/name", "http": server.url}[request.param]


def test_a_folder_an_index_and_a_file(client, server, site, top):
    tensors = weights("a", "b", "c")
    write_sharded(site / "sub", tensors, shard="part {} & 100%+é of {}.safetensors")
    write_safetensors(site / "one.safetensors", weights("d"))
    server.page_size = 1
    assert client.tensors(f"{top}/sub/") == client.tensors(f"{top}/sub/{INDEX}") == {0: summary(tensors)}
    assert client.tensors(f"{top}/one.safetensors") == {0: summary(weights("d"))}


def test_options_act_as_on_the_local_folder(client, wide, site):
    top = "s3://bucket"
    for options in (
        ["--tp", 4],
        ["--tp", 2, "--rank", 1, "--share", "off", "--dtype", "f32", "--verify", "full"],
    ):
        assert client.tensors(top, *options) == client.tensors(site, *options)
    assert client.tensors(top, "--stream") == wide


def test_verify_full_makes_no_request_for_each_few_rows(client, server, wide):
    words = ["s3://bucket", "--tp", 4, "--rank", 1, "--share", "off"]
    client.report(*words)
    requests, sent = len(server.requests), server.sent
    client.report(*words, "--verify", "full")
    assert len(server.requests) - 2 * requests <= len(wide[0])
    assert server.sent < 3.01 * sent


def test_variants_and_pipelines(client, site, top):
    write_json(site / "model_index.json", {"unet": ["diffusers", "UNet"], "vae": ["diffusers", "Vae"]})
    for part in ("unet", "vae"):
        write_safetensors(site / part / "diffusion_pytorch_model.safetensors", weights(part))
    write_safetensors(site / "unet" / "diffusion_pytorch_model.fp16.safetensors", weights("unet", seed=1))
    for options in ([], ["--variant", "fp16"]):
        assert client.tensors(top, *options) == client.tensors(site, *options)


@pytest.mark.parametrize("packing", [[], ["--pack"]])
def test_saved_ranks(client, server, site, model, top, packing):
    client.report(model, "--tp", 2, "--save", site / "saved", *packing)
    assert client.tensors(f"{top}/saved") == client.tensors(model, "--tp", 2)
    assert client.tensors(f"{top}/saved", "--rank", 1) == client.tensors(model, "--tp", 2, "--rank", 1)
    assert client.tensors(f"{top}/saved", "--tp", 1) == client.tensors(model)


def test_a_packed_model_of_many_requests(client, wide, site):
    client.report(site, "--save", site.parent / "packed", "--pack")
    shutil.move(site.parent / "packed", site)
    assert client.tensors("s3://bucket/packed") == wide
    assert client.tensors("s3://bucket/packed", "--tp", 2, "--rank", 1) == client.tensors(
        site, "--tp", 2, "--rank", 1
    )


def test_a_save_is_that_of_the_local_folder(client, site, top, tmp_path):
    write_model(site)
    for source, name in ((top, "remote"), (site, "local")):
        client.report(source, "--dtype", "bf16", "--save", tmp_path / name)
    assert files(tmp_path / "remote") == files(tmp_path / "local")
    assert "tokenizer.json" in files(tmp_path / "remote")


def test_a_plan_reads_only_headers_and_a_choice_only_its_bytes(client, server, wide, tmp_path):
    report = client.report("s3://bucket", "--dry-run", "--download", tmp_path / "kept")
    assert (report["io"], server.sent < 30_000, (tmp_path / "kept").exists()) == ("http", True, False)
    report = client.report("s3://bucket", "--include", "*.1.self_attn.o_proj*")
    assert report["bytes_fetched"] == report["bytes_loaded"] == 2 << 20


def test_a_bare_name_and_a_local_load_use_no_network(client, server, model):
    assert_mentions(client.error(3, "org/name"), "no such model in the Hugging Face cache", "hf://org/name")
    loaded = client.run(model, "--device", "cpu", env={"LD_DEBUG": "files"})
    assert (loaded.returncode, "libfst" in loaded.stderr, "libcurl" in loaded.stderr) == (0, True, False)
    assert server.requests == []


@pytest.mark.parametrize(
    ("code", "words", "parts"),
    [
        (3, ["s3://bucket/absent"], ["s3://bucket/absent", "HTTP 404 (NoSuchKey)"]),
        (3, ["hf://org/other"], ["hf://org/other", "HTTP 401", "HF_TOKEN"]),
        (3, ["hf://org/name@v9"], ["HTTP 404", "Check the revision"]),
        (3, ["hf://org/name/absent.safetensors"], ["absent.safetensors", "no such file"]),
        (3, ["{url}/absent"], ["can't be listed", "HTTP 404"]),
        (3, ["{url}/absent.safetensors"], ["absent.safetensors", "HTTP 404"]),
        (3, ["{url}/empty.safetensors"], ["is empty"]),
        (1, [f"{NOWHERE}/model.safetensors"], [NOWHERE, "that the server is running"]),
        (3, [f"http:/127.0.0.1:1/model?sig={SECRET}"], ["second slash"]),
        (3, [f'"http://me:{SECRET}@127.0.0.1:1/model"'], ["no quote"]),
        (3, [f"127.0.0.1:1/model?sig={SECRET}"], ["start with https://"]),
        (2, ["gs://bucket/model"], ["gs://", "AWS_ENDPOINT_URL"]),
        (2, [f"s3://key:{SECRET}/more@bucket"], ["AWS_SECRET_ACCESS_KEY"]),
        (2, [f"https://me:{SECRET}/more@127.0.0.1"], ["percent-encode"]),
        (2, ["{url}/model.safetensors?id=1", f"{{url}}/model.safetensors?id={SECRET}"], ["given twice"]),
        *(
            (
                2,
                ["s3://bucket/model.safetensors", option, f"{NOWHERE}/out?sig={SECRET}"],
                [option, "local path"],
            )
            for option in ("--save", "--download", "--check", "--write-manifest", "--rules")
        ),
        (2, ["s3://bucket", "local"], ["URLs and local paths"]),
        (5, ["s3://bucket/model.safetensors", "--io", "mmap"], ["--io mmap"]),
        (5, ["s3://bucket/model.safetensors", "--sha256"], ["no SHA-256"]),
    ],
)
def test_refusals(client, server, site, code, words, parts):
    write_model(site)
    (site / "empty.safetensors").touch()
    message = client.error(code, *(word.format(url=server.url) for word in words))
    assert_mentions(message, *parts)
    assert SECRET not in message


def test_a_missing_shard_is_named(client, site, top):
    write_sharded(site, weights("a", "b"))[1].unlink()
    assert_mentions(client.error(3, top), "1 is missing", "model-00002-of-00002.safetensors")


def test_secrets_in_a_url_reach_the_server_and_nothing_else(client, server, site, tmp_path):
    write_sharded(site, weights("a", "b"))
    url = server.url.replace("//", f"//me:{SECRET}@") + f"/?sig={SECRET}"
    kept = ["--download", tmp_path / "kept", "--write-manifest", tmp_path / "kept" / "manifest.json"]
    outputs = [client.run(url, "--verbose", "--json", *kept)]
    basic = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
    assert {(each.headers["authorization"], each.query["sig"]) for each in server.requests} == {
        (basic, SECRET)
    }
    server.meddle = lambda request, reply: Reply(403, SECRET.encode())
    outputs.append(client.run(url, "--verbose"))
    assert [each.returncode for each in outputs] == [0, 3]
    assert_mentions(outputs[1].stderr, "HTTP 403", "may have expired")
    written = [path.read_text(errors="replace") for path in (tmp_path / "kept").rglob("*") if path.is_file()]
    assert SECRET not in "".join(written + [each.stdout + each.stderr for each in outputs])


def write_certificate(pem, address="127.0.0.1"):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    pem.parent.mkdir(exist_ok=True)
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", f"/CN={pem.stem}"]
    request += ["-addext", f"subjectAltName=IP:{address}"]
    pem.write_bytes(subprocess.check_output(["openssl", *request, "-keyout", "-"], stderr=subprocess.DEVNULL))
    return pem


def test_tls_is_verified_and_never_given_up(client, server, site, tmp_path):
    pem = write_certificate(tmp_path / "server.pem")
    write_model(site)
    trusting = {"SSL_CERT_FILE": str(pem)}
    with Unruly(site, pem) as secure:
        url = f"{secure.url}/model.safetensors"
        assert_mentions(client.error(1, url), "certificate", "SSL_CERT_FILE")
        assert client.tensors(url, env=trusting) == client.tensors(site)
        secure.meddle = lambda request, reply: Reply(302, headers={"Location": server.url + request.path})
        assert_mentions(client.error(1, url, env=trusting), "not secure")
    assert server.requests == []


def test_which_certificates_count(client, site, tmp_path):
    pem = write_certificate(tmp_path / "folder" / "server.pem")
    other = write_certificate(tmp_path / "other.pem", "127.0.0.2")
    subprocess.run(["openssl", "rehash", pem.parent], check=True)
    write_model(site)
    with Unruly(site, pem) as secure, Unruly(site, other) as misnamed:
        url, trusting = f"{secure.url}/model.safetensors", {"CURL_CA_BUNDLE": str(other)}
        assert "set CURL_CA_BUNDLE" in client.error(1, url, env=trusting | {"SSL_CERT_FILE": str(pem)})
        assert "subject name" in client.error(1, f"{misnamed.url}/model.safetensors", env=trusting)
        for variable in ("SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"):
            client.report(url, env=trusting | {variable: str(pem.parent)})


def test_a_proxy_is_used(client, server, site):
    write_model(site)
    assert client.tensors(NOWHERE, env={"http_proxy": server.url}) == client.tensors(site)


class TestHub:
    @pytest.fixture
    def cdn(self, server, site):
        with Unruly(site) as server.cdn:
            yield server.cdn

    def test_the_token_stays_on_the_hub_and_each_file_is_resolved_once(
        self, client, server, cdn, wide, tmp_path
    ):
        (tmp_path / "hf").mkdir()
        (tmp_path / "hf" / "token").write_text("\ufeffhf_mine\r\n")
        report = client.report(
            "hf://org/name", "--sha256", env={"HF_HOME": "${PLACE}/hf", "PLACE": str(tmp_path)}
        )
        assert report["checkpoint"] == f"hf://org/name@{COMMIT}"
        assert report["checks"] == ["SHA-256 of 2 files equal to the hub's"]
        assert {each.headers.get("authorization") for each in server.requests} == {"Bearer hf_mine"}
        assert {each.headers.get("authorization") for each in cdn.requests} == {None}
        assert sum(each.path.endswith(".safetensors") for each in server.requests) == 2

    def test_an_expired_link_is_resolved_again_at_the_same_commit(self, client, server, cdn, wide):
        def expire(request, reply):
            server.commit = "d1" * 20  # main has moved on
            return Reply(403) if request.is_for_data and int(request.query["made"]) < 2 else None

        cdn.meddle = expire
        done = client.run("hf://org/name", "--verbose")
        assert (done.returncode, "HTTP 403; asking anew" in done.stderr) == (0, True)
        assert SECRET not in done.stdout + done.stderr

    @pytest.mark.parametrize("revision", ["v1", "refs/pr/3", "refs%2Fpr%2F3", COMMIT])
    def test_revisions(self, client, site, revision):
        write_model(site / "sub")
        assert client.report(f"hf://org/name@{revision}/sub")["checkpoint"] == f"hf://org/name@{COMMIT}/sub"

    @pytest.mark.parametrize("lies", [1, 1000])
    def test_sha256_catches_damage_even_to_the_first_read_alone(self, client, cdn, wide, lies):
        left = iter(range(lies))

        def damage(request, reply):
            if request.is_for_data and next(left, None) is not None:
                reply.body = bytes(reply.body[:-1]) + bytes([reply.body[-1] ^ 1])

        cdn.meddle = damage
        assert_mentions(client.error(4, "hf://org/name", "--sha256"), "safetensors")

    def test_a_gated_model(self, client, server, wide):
        refusal = Reply(403, headers={"X-Error-Code": "GatedRepo"})
        server.meddle = lambda request, reply: refusal if "/resolve/" in request.path else None
        assert_mentions(client.error(3, "hf://org/name"), "HTTP 403 (GatedRepo)", "ask for access")

    def test_offline(self, client, server, site, tmp_path):
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
        write_model(site)
        expected = client.tensors("hf://org/name", "--download", tmp_path / "kept")
        server.requests.clear()
        assert_mentions(client.error(3, "hf://org/name", env=offline), "HF_HUB_OFFLINE")
        assert client.tensors("hf://org/name", "--download", tmp_path / "kept", env=offline) == expected
        cached = write_model(tmp_path / "cache/models--org--name/snapshots" / COMMIT, seed=1)
        assert client.tensors("hf://org/name", env=offline) == client.tensors(cached)
        assert server.requests == []


class TestS3:
    def test_a_bucket_that_may_not_be_listed(self, client, server, wide):
        denied = Reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        server.meddle = lambda request, reply: denied if request.query or reply.status == 404 else None
        assert client.tensors("s3://bucket") == wide

    def test_a_header_that_proxies_rewrite_is_not_signed(self, client, server, site):
        write_model(site)
        client.report("s3://bucket", env={"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET})
        for request in server.requests:
            assert request.headers["accept-encoding"] == "identity"
            assert "accept-encoding" not in request.headers["authorization"]

    def test_the_region_is_learnt_and_expired_keys_are_renewed(self, client, server, wide, tmp_path):
        keys = {"Version": 1, "AccessKeyId": "id", "SecretAccessKey": SECRET, "SessionToken": "old"}
        write_json(tmp_path / "keys.json", keys)
        (tmp_path / "config").write_text(f"[default]\ncredential_process = cat '{tmp_path}/keys.json'\n")

        def meddle(request, reply):
            if "/eu-west-3/s3/" not in request.headers["authorization"]:
                write_json(tmp_path / "keys.json", keys | {"SessionToken": "new"})
                return Reply(301, headers={"x-amz-bucket-region": "eu-west-3"})
            if request.is_for_data and request.headers["x-amz-security-token"] == "old":
                return Reply(400, b"<Error><Code>ExpiredToken</Code></Error>")

        server.meddle = meddle
        assert client.tensors("s3://bucket", env={"AWS_CONFIG_FILE": str(tmp_path / "config")}) == wide

    @pytest.mark.parametrize(
        ("code", "config", "part"),
        [
            (2, "[profile other]", "AWS_PROFILE names 'work'"),
            (2, "[profile work]\naws_access_key_id = id", "no secret key"),
            (5, "[profile work]\nsso_session = corp", "aws configure export-credentials"),
            (5, f"[profile work]\ncredential_process = echo {SECRET}", "printed no JSON"),
            (5, f"[profile work]\ncredential_process = false {SECRET}", "failed"),
        ],
    )
    def test_unusable_profiles(self, client, tmp_path, code, config, part):
        (tmp_path / "config").write_text(config)
        message = client.error(
            code, "s3://bucket", env={"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_PROFILE": "work"}
        )
        assert (part in message, SECRET in message) == (True, False), message


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture(scope="module")
def url(store, wide_original):
    return store.upload(wide_original[0], "team a+b/wide=é")


class TestRealServer:
    @pytest.fixture
    def client(self, store):
        fst = Fst()
        fst.env = store.environment
        return fst

    def test_a_load_and_a_download(self, client, url, wide_original, tmp_path):
        folder, tensors = wide_original
        assert client.tensors(url) == client.tensors(url, "--download", tmp_path) == {0: summary(tensors)}
        assert files(tmp_path) == files(folder)

    def test_a_listing_of_two_pages(self, client, store, tmp_path):
        write_safetensors(tmp_path / "z.safetensors", weights("z"))
        for number in range(1001):
            (tmp_path / f"{number}.txt").touch()
        assert client.tensors(store.upload(tmp_path, "crowded")) == {0: summary(weights("z"))}

    def test_wrong_and_absent_keys(self, client, url):
        message = client.error(3, url, env={"AWS_SECRET_ACCESS_KEY": SECRET + "x"})
        assert_mentions(message, url, "HTTP 403 (SignatureDoesNotMatch)", "came from the environment")
        assert SECRET not in message
        assert_mentions(client.error(3, url, env={"AWS_ACCESS_KEY_ID": ""}), "HTTP 403", "No credentials")
        assert_mentions(client.error(3, "s3://absent/model"), "NoSuchBucket")

    @pytest.mark.parametrize("profile", ["keys", "process", "nested"])
    def test_profiles_as_editors_save_them(self, client, store, url, tmp_path, profile):
        output = json.dumps({"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET})
        texts = {
            "credentials": f"[default]\naws_access_key_id = wrong\n\n[keys]\n"
            f"AWS_ACCESS_KEY_ID={KEY_ID}\n; a remark\naws_secret_access_key = {SECRET} \n",
            "config": f"[profile  keys]\ns3 =\n  addressing_style = path\nendpoint_url = {store.url}/\n"
            f"[profile process]\nservices = own\ncredential_process = echo '{output}'\n"
            f"[profile nested]\ncredential_process = echo '{output}'\ns3 =\n  endpoint_url = {store.url}\n"
            f"[services own]\ns3 =\n\tendpoint_url = {store.url}\n",
        }
        (tmp_path / ".aws").mkdir()
        for name, text in texts.items():
            (tmp_path / ".aws" / name).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
        # Should the endpoint be overlooked, the request goes to a dead proxy and not to AWS.
        unset = {"AWS_ACCESS_KEY_ID": "", "AWS_ENDPOINT_URL": "", "https_proxy": NOWHERE}
        report = client.report(url, "--dry-run", env=unset | {"HOME": str(tmp_path), "AWS_PROFILE": profile})
        assert report["files"] == 2
