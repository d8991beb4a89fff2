from tests.support.command import samebits


def test_the_story_holds_and_its_commands_can_be_repeated(tmp_path):
    done = samebits("demo", "--json", "-o", tmp_path)
    assert done.status == 0
    original, careless, converted = done.json["answers"]
    assert original["top_class"] == converted["top_class"] != careless["top_class"]
    (finding,) = (f for f in done.json["diff"]["findings"] if f["cause"] != "rounding")
    assert (finding["cause"], finding["proved"]) == ("bias-scale", True)
    hashes = [text for text in done.json["hashes"].values() if not text.startswith("not run")]
    assert len(hashes) >= 2 and len(set(hashes)) == 1
    assert samebits("diff", tmp_path / "keywords.onnx", tmp_path / "keywords.tflite").status == 0


def test_it_may_be_run_twice_in_one_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("samebits.cli.commands.demo._tell", lambda _: {})
    assert [samebits("demo", "-o", tmp_path).status for _ in range(2)] == [0, 0]
