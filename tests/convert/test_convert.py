import errno
import io
import itertools
import json
import os
import random

import pytest
import safetensors
import safetensors.torch
import torch
from support.files import FLOATS, differences, noise, weights, write, write_rank, write_shards
from support.processes import kill_when_it_hangs

from warmload import CheckpointError, load_file
from warmload.cli import main
from warmload.convert import assembly, companions, run
from warmload.convert import output as output_module
from warmload.convert.plan import plan_conversion
from warmload.convert.source import open_source
from warmload.formats.header import read_header
from warmload.system.identity import FileIdentity

UNET = {"model.diffusion_model.w": noise(33, 7, dtype=torch.float32), "first_stage_model.quant_conv.w": noise(5)}
EMA = {"model_ema.w": noise(33, 7, dtype=torch.float32, seed=1)}
UNCAST = {
    "v_pred": torch.empty(0),
    "alphas_cumprod": noise(9, dtype=torch.float32),
    "cond_stage_model.position_ids": noise(3, dtype=torch.int64),
}
MATRIX = noise(6, 8)


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "new.safetensors"


def convert(source, output, dtype=None, ranks=None, files=None, **options):
    return run.convert(plan_conversion(open_source(source, ranks, files), dtype, **options), output).notes


def test_casting_and_pruning_keep_metadata_markers_and_the_schedule(tmp_path, output, capsys):
    source = write(tmp_path / "a.safetensors", EMA | UNET | UNCAST, misalign=3, metadata={"title": "<é>"})
    source.with_suffix(".yaml").write_text("parameterization: v")
    before = source.read_bytes()
    assert main(["convert", str(source), str(output), "--dtype", "bf16", "--drop-ema", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["size"], result["cast"], result["dropped"], result["warnings"]) == (output.stat().st_size, 2, 1, [])
    expected = {name: tensor.bfloat16() for name, tensor in UNET.items()} | UNCAST
    assert differences(load_file(output), expected) == []
    assert safetensors.safe_open(output, "pt").metadata() == {"title": "<é>"}
    header = read_header(FileIdentity.of(output))
    assert header.data_start % 4096 == 0
    assert all(tensor.start % tensor.dtype.itemsize == 0 for tensor in header.tensors.values())
    assert (source.read_bytes(), output.with_suffix(".yaml").read_text()) == (before, "parameterization: v")


def test_ema_weights_stay_unless_asked_and_when_there_are_no_others(tmp_path, output):
    convert(write(tmp_path / "a.safetensors", EMA | UNET), output)
    assert differences(load_file(output), EMA | UNET) == []
    convert(write(tmp_path / "b.safetensors", EMA), second := output.with_stem("second"), drop_ema=True)
    assert differences(load_file(second), EMA) == []


def test_ema_weights_that_the_config_draws_with_are_not_dropped(tmp_path, output):
    config = (source := write(tmp_path / "a.safetensors", EMA | UNET)).with_suffix(".yaml")
    config.write_text("params:\n  use_ema: true")
    with pytest.raises(CheckpointError, match="draws with its EMA weights"):
        convert(source, output, drop_ema=True)
    config.write_text("params:\n  use_ema: False  # use_ema: true")
    convert(source, output, drop_ema=True)
    assert differences(load_file(output), UNET) == []


def matrix(dtype):
    return noise(4, 4, dtype=torch.float32).abs().to(dtype)


F32, U8, FP8 = matrix(torch.float32), matrix(torch.uint8), matrix(torch.float8_e4m3fn)
QUANTISED = {
    "nvfp4": {"weight": U8, "weight_scale": FP8, "weight_scale_2": F32, "pre_quant_scale": F32, "q._amax": F32},
    "mxfp8": {"weight": FP8, "scales": U8},
    "nunchaku": {"qweight": matrix(torch.int8), "wscales": F32, "smooth": F32, "lora_down": F32, "wtscale": F32},
    "NF4": {"weight": U8, "weight.absmax": F32, "weight.quant_map": F32, "weight.nested_offset": F32},
    "NF4 stored as floats": {"weight": F32, "weight.quant_state.bitsandbytes__nf4": U8[0]},
    "scaled fp8": {"weight": FP8, "scale_weight": F32},
    "fp8 with an unknown scale": {"weight": FP8, "factor": F32},
    "comfy_quant": {"weight": FP8, "comfy_quant": U8[0]},
    "GPTQ and AWQ": {"qweight": matrix(torch.int32), "qzeros": matrix(torch.int32), "scales": F32},
    "quanto": {"weight._data": FP8, "weight._scale": F32, "output_scale": F32},
    "packed": {"weight_packed": matrix(torch.int64), "step": F32},
}
PLAIN = {"blocks.10.weight": F32, "blocks.1_norm.weight": F32, "blocks.modulation": F32, "top": F32}


def save(path, tensors, metadata=None):
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def halved(tensors):
    return {name: tensor.half() for name, tensor in tensors.items()}


@pytest.mark.parametrize("kind", QUANTISED)
def test_the_whole_of_a_quantised_layer_is_left_alone(tmp_path, output, kind):
    layer = {f"blocks.1.{name}": tensor for name, tensor in (QUANTISED[kind] | {"bias": F32}).items()}
    assert "quantised" in convert(save(tmp_path / "a.safetensors", layer | PLAIN), output, torch.float16)[0]
    assert differences(load_file(output), layer | halved(PLAIN)) == []


@pytest.mark.parametrize(
    ("kept", "metadata"),
    [
        ({"w": U8, "w.absmax": F32, "w_step": F32}, None),
        ({"a.weight": FP8, "a.bias": F32, "scaled_fp8": F32[0, :2]}, None),
        ({"a.weight": FP8, "a.bias": F32}, {"quantization": "fp8, scaled by 4"}),
        ({"a.weight": F32, "a.bias": F32}, {"_quantization_metadata": '{"layers": {"a": {"format": "new"}}}'}),
    ],
)
def test_other_signs_of_quantisation(tmp_path, output, kept, metadata):
    convert(save(tmp_path / "a.safetensors", kept | PLAIN, metadata), output, torch.float16)
    assert differences(load_file(output), kept | halved(PLAIN)) == []


def test_plain_fp8_and_the_neighbours_of_indices_are_cast(tmp_path, output):
    cast = {"a.weight": FP8, "a.bias": F32, "b.weight": F32, "b.c.weight": F32}
    kept = {"b.index": matrix(torch.int64), "b.spiece_model": U8[0], "b.position_ids": torch.tensor([[75.9999]])}
    assert convert(save(tmp_path / "a.safetensors", cast | kept), output, torch.float16) == []
    assert differences(load_file(output), halved(cast) | kept) == []


def test_a_quantisation_that_cannot_be_placed_or_merged_is_refused(tmp_path, output):
    source = save(tmp_path / "a.safetensors", PLAIN, {"quantization_config": '{"method": "new"}'})
    with pytest.raises(CheckpointError, match="does not show in which layers"):
        convert(source, output, torch.float16)
    index = write_shards(tmp_path / "model", {"a": U8, "b": U8}, 2, metadata={"_quantization_metadata": "a"})
    save(index.with_name("model-00002-of-00002.safetensors"), {"b": U8}, {"_quantization_metadata": "b"})
    with pytest.raises(CheckpointError, match="only one description"):
        convert(index, output)
    assert not any(output.parent.iterdir())


@pytest.mark.parametrize(
    ("stored", "target", "large", "small"),
    [
        (torch.float32, "fp16", 65520, 1e-9),
        (torch.bfloat16, "fp16", 7e4, 1e-6),
        (torch.float32, "bf16", torch.finfo(torch.float32).max, 1e-42),
        (torch.float64, "bf16", 1e39, 1e-50),
        (torch.float64, "fp32", 1e39, 1e-50),
    ],
)
def test_a_tensor_beyond_the_range_keeps_its_precision(tmp_path, output, capsys, stored, target, large, small):
    def tensors(**values):
        return {name: torch.tensor(each, dtype=stored) for name, each in values.items()}

    cast = tensors(odd=[-65000, float("inf"), float("nan")], zeros=[0, -0.0], mixed=[small, -1])
    kept = tensors(high=[1, large], low=[-large, float("nan")], faint=[0, -small], scalar=large)
    assert main(["convert", str(write(tmp_path / "a.safetensors", cast | kept)), str(output), "--dtype", target]) == 0
    assert "keep their own: 'high', 'low', 'faint' and 1 more." in capsys.readouterr().err
    cast = load_file(write(tmp_path / "b.safetensors", cast), dtype=target)
    assert differences(load_file(output), cast | kept) == []
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize("seed", range(10))
def test_no_value_moves_by_more_than_the_rounding_of_its_tensors_largest(tmp_path, output, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(assembly, "BATCH_BYTES", rng.choice([16, 200, 10**6]))
    tensors = {name: noise(30, dtype=torch.float32, seed=seed) * 10 ** rng.uniform(-12, 6) for name in "abcdef"}
    for tensor in tensors.values():
        tensor[rng.randrange(30)] *= 10 ** rng.randrange(8)
    convert(write(tmp_path / "a.safetensors", tensors), output, torch.float16)
    for name, written in load_file(output).items():
        peak = tensors[name].abs().max()
        assert (written.float() - tensors[name]).abs().max() <= peak * 2**-11
        assert (written.dtype == torch.float16) == (2**-14 <= peak < 65520)


def test_shards_are_merged_in_large_writes_with_no_seek(tmp_path, output, monkeypatch):
    class AppendOnly(io.FileIO):
        seek = truncate = None

        def write(self, data):
            writes.append(len(data))
            return super().write(data)

    writes = []
    monkeypatch.setattr(assembly, "BATCH_BYTES", 4 * 2**20)
    monkeypatch.setattr(output_module, "io", type("io", (), {"FileIO": AppendOnly}))
    convert(write_shards(tmp_path / "model", tensors := weights(), metadata={"format": "pt"}).parent, output)
    assert differences(safetensors.torch.load_file(output), tensors) == []
    assert safetensors.safe_open(output, "pt").metadata() == {"format": "pt"}
    assert 2 * 2**20 <= min(writes[1:-1]) <= max(writes) <= 4 * 2**20


@pytest.mark.parametrize("seed", range(25))
def test_any_grid_of_slices_is_merged(tmp_path, output, monkeypatch, seed):
    rng, tensors, ranks = random.Random(seed), {}, {}
    monkeypatch.setattr(assembly, "BATCH_BYTES", rng.choice([16, 200, 10**6]))
    for name in "abcd":
        shape = [rng.randint(1, 9) for _ in range(rng.randint(0, 3))]
        tensors[name] = noise(*shape, dtype=rng.choice([*FLOATS, torch.int64, torch.uint8]), seed=seed)
        cuts = [itertools.pairwise([0, *sorted(rng.choices(range(n), k=rng.randint(0, 2))), n]) for n in shape]
        rng.shuffle(cells := list(itertools.product(*cuts)))
        for rank, cell in enumerate(cells, 1):  # Some are empty, as where a tensor has fewer rows than ranks.
            ranks.setdefault(rank, {})[name] = tensors[name][tuple(slice(*c) for c in cell)], [c[0] for c in cell]
    files = [write_rank(tmp_path / "save", rank, slices) for rank, slices in ranks.items()]
    convert(rng.choice([*files, tmp_path / "save"]), output, dtype := rng.choice([None, *FLOATS]), len(files))
    assert differences(load_file(output), tensors, dtype) == []
    assert safetensors.safe_open(output, "pt").metadata() == {"format": "pt"}


@pytest.mark.parametrize(
    ("second", "offsets", "cause"),
    [
        (MATRIX[:, 3:], (0, 3), r"'w' in shard-00001-\S+ and shard-00002-\S+ overlap"),
        (MATRIX[:, :4], (0, 0), "overlap"),
        (MATRIX[:, 5:], (0, 5), "'w' leave a gap"),
        (MATRIX[:5, 4:], (0, 4), "'w' leave a gap"),
        (MATRIX[:, 4:].float(), (0, 4), "disagree about what 'w' is"),
        (MATRIX[:, 4:], (0, -4), "does not say where its slices belong"),
        (MATRIX[:, 4:], (4,), "does not say where its slices belong"),
    ],
    ids=range(7),
)
def test_slices_that_do_not_tile_are_refused(tmp_path, output, second, offsets, cause):
    write_rank(tmp_path, 1, {"w": (MATRIX[:, :4], (0, 0))})
    write_rank(tmp_path, 2, {"w": (second, offsets)})
    with pytest.raises(CheckpointError, match=cause):
        convert(tmp_path, output, ranks=2)
    assert not any(output.parent.iterdir())


def test_a_missing_rank_or_part_is_named(tmp_path, output):
    write_rank(tmp_path, 1, {"w": (MATRIX[:2], (0, 0))})
    write_rank(tmp_path, 3, {"w": (MATRIX[4:], (4, 0))})
    with pytest.raises(CheckpointError, match=r"leave a gap\. shard-00002-model-00001-of-00001\.safetensors is not"):
        open_source(tmp_path)
    write_rank(tmp_path / "parts", 1, {"w": (MATRIX, (0, 0))}, part=1, parts=2)
    with pytest.raises(CheckpointError, match=r"shard-00001-model-00002-of-00002\.safetensors is missing"):
        open_source(tmp_path / "parts")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--ranks N"),
        (["--files", "2"], "--ranks N"),
        (["--ranks", "3"], "shard-00003-model-00001-of-00001.safetensors is not in save"),
        (["--ranks", "3", "--files", "3"], "has 2 files of slices"),
        (["--ranks", "1"], "has slices of rank 2"),
        (["--ranks", "0"], "has slices of rank 2"),
    ],
)
def test_slices_without_their_last_rank_are_never_merged(tmp_path, output, capsys, options, cause):
    for rank in (1, 2):
        write_rank(tmp_path / "save", rank, {"w": (MATRIX.chunk(3)[rank - 1], (2 * rank - 2, 0))})
    assert main(["convert", str(tmp_path / "save"), str(output), *options]) == 1
    assert (cause in capsys.readouterr().err, list(output.parent.iterdir())) == (True, [])


def test_a_part_that_one_rank_lacks_needs_the_number_of_files(tmp_path, output):
    for rank in (1, 2):
        write_rank(tmp_path, rank, {"w": (MATRIX.chunk(2)[rank - 1], (3 * rank - 3, 0))}, 1, 2)
    write_rank(tmp_path, 1, {"v": (MATRIX, (0, 0))}, 2, 2)
    with pytest.raises(CheckpointError, match=r"shard-00002-model-00002-of-00002\.safetensors is not in .*--files N"):
        convert(tmp_path, output, ranks=2)
    convert(tmp_path, output, ranks=2, files=3)
    assert differences(load_file(output), {"w": MATRIX, "v": MATRIX}) == []
    write_rank(tmp_path, 3, {"u": (MATRIX, (0, 0))})
    with pytest.raises(CheckpointError, match="is not numbered as a file of this save"):
        convert(tmp_path, output, ranks=3, files=4)


def test_renamed_slices_need_their_ranks_too(tmp_path, output):
    for rank in (1, 2):
        file = write_rank(tmp_path, rank, {"w": (MATRIX.chunk(2)[rank - 1], (3 * rank - 3, 0))})
        file = file.rename(tmp_path / f"{rank}.safetensors")
    for source, ranks, cause in [(tmp_path, None, "--ranks N"), (file, None, "one rank's"), (file, 2, "Leave out")]:
        with pytest.raises(CheckpointError, match=cause):
            convert(source, output, ranks=ranks)
    convert(tmp_path, output, ranks=2)
    assert differences(load_file(output), {"w": MATRIX}) == []


def test_loading_slices_points_to_the_converter(tmp_path):
    write_rank(tmp_path, 1, {"w": (MATRIX, (0, 0))})
    with pytest.raises(CheckpointError, match="warmload convert"):
        load_file(tmp_path)


def test_no_file_is_ever_overwritten(tmp_path, output, capsys):
    source = write(tmp_path / "a.safetensors", UNET)
    before = source.read_bytes()
    assert main(["convert", str(source), str(source), "--dtype", "fp16"]) == 1
    assert "already exists" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match="already exists"):
        run.convert(plan_conversion(open_source(source)), output, lambda *progress: output.write_text("mine"))
    assert (source.read_bytes(), output.read_text(), list(output.parent.iterdir())) == (before, "mine", [output])


@pytest.mark.parametrize(("name", "cause"), [("new.ckpt", "must end in"), ("no/new.safetensors", "does not exist")])
def test_a_bad_output_is_explained(tmp_path, name, cause):
    with pytest.raises(CheckpointError, match=cause):
        convert(write(tmp_path / "a.safetensors", UNET), tmp_path / name)


@pytest.mark.parametrize(
    ("error", "seen"), [(OSError(errno.ENOSPC, "No space"), CheckpointError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_run_leaves_nothing(tmp_path, output, monkeypatch, error, seen):
    def fail(file, data):
        raise error

    monkeypatch.setattr(run, "write_all", fail)
    with pytest.raises(seen):
        convert(write(tmp_path / "a.safetensors", UNET), output)
    assert not any(output.parent.iterdir())


def test_a_source_that_changes_meanwhile_gives_no_file(tmp_path, output):
    source = write(tmp_path / "a.safetensors", UNET)
    with pytest.raises(CheckpointError, match="changed while"):
        run.convert(plan_conversion(open_source(source)), output, lambda *progress: write(source, UNET | EMA))
    assert not any(output.parent.iterdir())


def test_a_killed_run_leaves_nothing_that_looks_finished_and_the_next_tidies_up(tmp_path, output, monkeypatch):
    source = write(tmp_path / "a.safetensors", UNET)
    code = "from warmload.cli import main\nos.fsync = hang\nmain(['convert', *sys.argv[1:]])"
    kill_when_it_hangs(code, source, output)
    assert [path.suffix for path in output.parent.iterdir()] == [".unfinished"]
    convert(source, output)
    assert list(output.parent.iterdir()) == [output]


def test_a_run_on_another_machine_is_left_alone_for_a_day(tmp_path, output):
    running, old = (output.with_name(f"warmload-00000000-999999999-{n:08}.unfinished") for n in range(2))
    running.touch()
    old.touch()
    os.utime(old, (1e9, 1e9))
    convert(write(tmp_path / "a.safetensors", UNET), output)
    assert set(output.parent.iterdir()) == {running, output}


def test_the_config_is_there_before_the_model_and_a_second_run_accepts_it(tmp_path, output, monkeypatch):
    (source := write(tmp_path / "a.safetensors", UNET)).with_suffix(".yaml").write_text("parameterization: v")
    with monkeypatch.context() as patch:
        rename = output_module._rename_without_replacing
        patch.setattr(output_module, "_rename_without_replacing", lambda a, b: 1 / 0 if b == output else rename(a, b))
        with pytest.raises(ZeroDivisionError):
            convert(source, output)
    assert list(output.parent.iterdir()) == [output.with_suffix(".yaml")]
    assert convert(source, output) == []


@pytest.mark.parametrize(
    ("card", "has_namesake", "expected"),
    [
        ('{"vae": "kl-f8.pt", "sha256": "the source\'s"}', True, "kl-f8.pt"),
        ('{"vae": "None"}', True, "None"),
        ('{"vae": "Automatic"}', True, "a.v1.vae.pt"),
        ("[damaged", True, "a.v1.vae.pt"),
        ("[]", False, None),
        (None, False, None),
    ],
)
def test_the_new_file_keeps_the_sources_vae(tmp_path, output, card, has_namesake, expected):
    source, new_card = write(tmp_path / "a.v1.safetensors", UNET), output.with_suffix(".json")
    if card:
        (tmp_path / "a.v1.json").write_text(card)
    if has_namesake:
        (tmp_path / "a.v1.vae.pt").touch()
    assert convert(source, output) == []
    assert json.loads(new_card.read_text()) == {"vae": expected} if expected else not new_card.exists()


@pytest.mark.parametrize("modules", [{"vae_te": ["ae.sft", "clip_l.sft"]}, {"vae": "cleared.pt", "vae_te": []}])
def test_the_new_file_keeps_the_modules_of_a_card_from_forge(tmp_path, output, modules):
    source = write(tmp_path / "a.safetensors", UNET)
    source.with_suffix(".json").write_text(json.dumps(modules | {"notes": "about the source"}))
    assert convert(source, output) == []
    assert json.loads(output.with_suffix(".json").read_text()) == modules


@pytest.mark.parametrize(
    ("of_source", "ending", "text"),
    [
        (".vae.pt", ".json", "mine"),
        (".yaml", ".yaml", "parameterization: v"),
        (".txt", ".yaml", "parameterization: v"),
        (".txt", ".json", '{"vae": "other.pt"}'),
        (".txt", ".vae.pt", "weights"),
    ],
)
def test_a_companion_that_is_in_the_way_stays_and_stops_the_conversion(tmp_path, output, of_source, ending, text):
    (source := write(tmp_path / "a.safetensors", UNET)).with_suffix(of_source).write_text("the source's")
    (obstacle := output.with_suffix(ending)).write_text(text)
    with pytest.raises(CheckpointError, match=f"{obstacle.name} would give new.safetensors another config or VAE"):
        convert(source, output)
    assert (obstacle.read_text(), list(output.parent.iterdir())) == (text, [obstacle])


@pytest.mark.parametrize("ending", [".yaml", ".vae.pt"])
def test_no_model_is_written_without_its_companion(tmp_path, output, monkeypatch, ending):
    def fail(file, data):
        raise OSError(errno.ENOSPC, "No space")

    (source := write(tmp_path / "a.safetensors", UNET)).with_suffix(ending).write_text("the source's")
    monkeypatch.setattr(companions, "write_all", fail)
    with pytest.raises(CheckpointError, match=r"new\.(yaml|json) could not be written: No space"):
        convert(source, output)
    assert not any(output.parent.iterdir())


def test_one_shard_alone_is_refused(tmp_path, output):
    index = write_shards(tmp_path / "model", weights(shape=(2, 2)))
    with pytest.raises(CheckpointError, match="only one shard"):
        convert(index.with_name("model-00001-of-00003.safetensors"), output)
