from draftwood.server.batch.identity import Identity, source_digest
from draftwood.server.batch.rows import Row
from draftwood.spec.config import EngineConfig, LoraModule


def test_an_adapters_files_count_only_for_its_own_rows(batch, tmp_path):
    def ids(*adapters):
        identity = Identity(EngineConfig(model=str(batch.model), lora_modules=adapters), {})
        return [identity.of(Row(0, "", "a", "/generate", {"model": model})) for model in (None, "tuned")]

    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_config.json").write_text("{}")
    found = [ids()]
    for weights in ("old", "new"):
        (folder / "adapter_model.safetensors").write_text(weights)
        found.append(ids(LoraModule("tuned", str(folder))))
    assert [len(set(each)) for each in zip(*found, strict=True)] == [1, 3]


def test_every_part_of_a_gguf_model_counts(tmp_path):
    first, second = (tmp_path / f"model-0000{part}-of-00002.gguf" for part in (1, 2))
    first.write_text("GGUF")
    second.write_text("GGUF old")
    before = source_digest(str(first))
    second.write_text("GGUF new")
    assert source_digest(str(first)) != before
