"""Each part of a fork's model is kept, overwritten, refilled or built, and its weights stream into it."""

import struct
import weakref
from contextlib import contextmanager

import pytest
import torch
from support.files import noise, raw_bytes, write, write_gguf
from support.forks import checkpoint, part, start
from support.gpu import DEVICE, needs_gpu_in_inference_mode

from warmload import CheckpointError
from warmload.loader.load import Load
from warmload.timing.report import BUILD

UNET, CLIP, VAE = "model.diffusion_model.", "cond_stage_model.", "first_stage_model."
Q4_0, Q8_0, F16 = 2, 8, 1
BLOCK_BYTES = {Q4_0: 18, Q8_0: 34}

each_fork = pytest.mark.parametrize("kind", ["forge", "neo", "reforge"])
each_forge = pytest.mark.parametrize("kind", ["forge", "neo"])


def quantised(kind, shape, seed):
    count = shape[0] * shape[1] // 32 * BLOCK_BYTES[kind]
    return kind, shape, raw_bytes(noise(count, dtype=torch.uint8, seed=seed))


def gguf_model(seed, second=Q8_0):
    return {
        f"{UNET}to_k.weight": (F16, (500, 768), raw_bytes(noise(500, 768, seed=seed))),
        f"{UNET}first.weight": quantised(Q4_0, (64, 960), seed),
        f"{UNET}second.weight": quantised(second, (64, 960), seed + 1),
    }


def scaled_model(seed):
    return checkpoint(seed, without=(CLIP, VAE)) | {
        f"{UNET}first.weight": noise(64, 960, dtype=torch.int8, seed=seed),
        f"{UNET}first.weight_scale": torch.tensor(float(seed)),
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, seed in (("a", 1), ("b", 2)):
        write(folder / f"{name}.safetensors", checkpoint(seed))
        write(folder / f"wide-{name}.safetensors", checkpoint(seed + 2, width=1024))
        write(folder / f"scaled-{name}.safetensors", scaled_model(seed))
        write_gguf(folder / f"{name}.gguf", gguf_model(seed))
    write_gguf(folder / "odd.gguf", gguf_model(2, second=Q4_0))
    write(folder / "v.safetensors", checkpoint(5) | {"v_pred": noise(0)})
    for name, seed in (("adapter-a", 6), ("adapter-b", 7)):
        write(
            folder / f"{name}.safetensors", checkpoint(seed, without=(CLIP, VAE)) | {"adapter": noise(8, 8, seed=seed)}
        )
    return folder


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder, encoder = tmp_path_factory.mktemp("modules"), part(12, CLIP)
    plain = {name: (F16, tuple(tensor.shape), raw_bytes(tensor)) for name, tensor in encoder.items()}
    packed = {"token_embedding.weight": quantised(Q8_0, (50, 32), 1), "layer.weight": quantised(Q4_0, (8, 64), 2)}
    files = [
        write(folder / "t5.safetensors", encoder),
        write(folder / "vae.safetensors", part(13, VAE)),
        write_gguf(folder / "t5.gguf", plain | packed, [(b"general.alignment", 4, struct.pack("<I", 32))]),
    ]
    return list(map(str, files))


@pytest.fixture
def chosen(modules):
    return {"forge_additional_modules": modules[:2]}


@contextmanager
def losing_the_drive():
    def fill(*arguments, **options):
        raise CheckpointError("The drive is gone.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Load, "fill", fill)
        with pytest.raises(CheckpointError, match="drive is gone"):
            yield


@pytest.fixture
def fills(monkeypatch):
    """The name of the file and the destinations, for each pass."""

    def fill(load, destinations, **options):
        found.append((load.file.name, destinations))
        usual(load, destinations, **options)

    found, usual = [], Load.fill
    monkeypatch.setattr(Load, "fill", fill)
    return found


def images(host, steps, **options):
    return [host.switch(name, lora, **options) for name, lora in steps]


def stock_images(kind, models, steps, prepare=lambda host: None, **options):
    with start(kind, models, warmload=False, prepare=prepare) as host:
        return images(host, steps, **options)


@each_forge
@pytest.mark.parametrize("name", ["{}.gguf", "scaled-{}.safetensors"])
def test_quantised_files_of_one_kind_are_refilled_from_ram(kind, models, chosen, name, reads):
    a, b = name.format("a"), name.format("b")
    steps = [(a, None), (b, 1), (a, 1), (b, None), (a, None)]
    expected = stock_images(kind, models, steps, **chosen)
    with start(kind, models) as host:
        found = images(host, steps[:2], **chosen)
        reads.clear()
        assert found + images(host, steps[2:]) == expected
        assert (reads, host.last_load.source, len(host.layers.engines)) == ([], "ram", 1)
        assert BUILD not in {phase.kind for phase in host.last_load.phases}
        assert host.readers.files_read == host.hashes.files_read == []


@each_forge
def test_an_encoder_that_casts_itself_at_first_use_is_refilled_from_ram(kind, models, chosen, reads):
    steps = [("a.gguf", None), ("b.gguf", 1), ("a.gguf", 1), ("b.gguf", None)]
    expected = stock_images(kind, models, steps, casts_at_first_use=True, **chosen)
    with start(kind, models) as host:
        found = images(host, steps[:2], casts_at_first_use=True, **chosen)
        reads.clear()
        assert found + images(host, steps[2:]) == expected
        assert (reads, len(host.layers.engines)) == ([], 1)


@each_forge
def test_a_gguf_layer_adopts_the_bytes_that_were_read(kind, models, chosen, monkeypatch, fills):
    with start(kind, models) as host:
        monkeypatch.setattr("modules.gguf.bake", lambda model: None)
        host.switch("a.gguf", **chosen)
        read = next(found for name, found in fills if name == "a.gguf")[f"{UNET}first.weight"]
        assert host.model.forge_objects.unet.model.diffusion_model.first.weight.data_ptr() == read.data_ptr()


@each_forge
def test_a_refill_writes_into_the_ram_that_the_layer_had(kind, models, chosen):
    with start(kind, models) as host:
        host.switch("scaled-a.safetensors", **chosen)
        before = host.model.forge_objects.unet.model.diffusion_model.first.weight.untyped_storage()
        host.switch("scaled-b.safetensors")
        assert host.model.forge_objects.unet.model.diffusion_model.first.weight.data_ptr() == before.data_ptr()


@each_forge
def test_one_tensor_of_another_type_gets_a_new_diffusion_model_and_nothing_else(kind, models, chosen):
    expected = stock_images(kind, models, [("odd.gguf", None)], **chosen)
    with start(kind, models) as host:
        host.switch("a.gguf", **chosen)
        assert host.parts_built_for("odd.gguf") == ["unet"]
        assert "the quantisation differs" in " ".join(host.last_load.notes)
        assert [host.draw()] == expected


@each_forge
@pytest.mark.parametrize("encoder", [0, 2], ids=["safetensors", "gguf"])
def test_modules_that_stay_chosen_are_neither_read_nor_built_again(kind, models, modules, encoder, reads, fills):
    chosen = {"forge_additional_modules": [modules[encoder], modules[1]], "warmload_ram_budget": "0"}
    names = ["a.safetensors", "wide-a.safetensors", "a.gguf", "scaled-a.safetensors", "b.gguf", "b.safetensors"]
    steps = list(zip(names, [1, None, 1, 1, None, None], strict=True))
    expected = stock_images(kind, models, steps, **chosen)
    with start(kind, models) as host:
        found = images(host, steps[:1], **chosen)
        host.layers.built.clear()
        fills.clear()
        reads.clear()
        assert found + images(host, steps[1:]) == expected
        assert ([name for name, _ in fills], "vae.safetensors" in reads) == (names[1:], False)
        assert host.layers.built == ["unet"] * 3  # The last two had had their turn.
        assert len(host.module("backend.loader").tokenizers_loaded) == 1
        assert host.module("modules.gguf").dequantised.count((50, 32)) == (encoder == 2)


@each_forge
def test_what_the_checkpoint_adds_to_a_kept_text_encoder_follows_the_checkpoint(kind, models, chosen):
    def move_adapter(host):  # As Neo does for Anima.
        def process(config, state_dict):
            return usual(config, state_dict) | {"adapter.weight": state_dict["adapter"]}

        usual, host.layers.Config.process_clip_state_dict = host.layers.Config.process_clip_state_dict, process

    steps = [("adapter-a.safetensors", 1), ("adapter-b.safetensors", None)]
    expected = stock_images(kind, models, steps, move_adapter, **chosen)
    with start(kind, models, prepare=move_adapter) as host:
        assert images(host, steps, **chosen) == expected
        assert host.last_load.bytes_loaded == (500 * 768 + 8 * 8) * 2


@each_forge
def test_an_architectures_empty_layers_serve_its_next_turn(kind, models):
    names = ["a", "wide-a", "b", "v", "wide-b"]
    steps = [(f"{name}.safetensors", lora) for name, lora in zip(names, [1, 1, None, 1, None], strict=True)]
    expected = stock_images(kind, models, steps)
    with start(kind, models) as host:
        assert images(host, steps) == expected
        assert host.layers.built == ["unet", "text_encoder", "vae", "unet"]
        assert kind != "neo" or host.module("backend.args").dynamic_args.ops == "for a width of 1024"
        assert host.parts_built_for("a.safetensors", forge_unet_storage_dtype=torch.bfloat16) == ["unet"]
        assert len(host.parts_built_for("wide-a.safetensors", doubles_weights=True)) == 3


@each_forge
def test_a_part_that_an_extension_has_changed_is_not_kept(kind, models, chosen):
    with start(kind, models) as host:
        host.switch("a.safetensors", **chosen)
        host.model.first_stage_model.register_forward_hook(print)
        assert host.parts_built_for("b.safetensors") == ["vae"]


@each_fork
def test_the_previous_weights_are_freed_before_the_next_are_read(kind, models, monkeypatch):
    def fill(*arguments, **options):
        freed.append(storage.expired())
        usual(*arguments, **options)

    with start(kind, models) as host:
        host.switch("a.safetensors", lora=1)
        previous = host.model  # As an extension may hold it.
        weight = weakref.ref(previous.forge_objects.unet.model.diffusion_model.to_k.weight)
        storage = torch.multiprocessing.reductions.StorageWeakRef(weight().untyped_storage())
        freed, usual = [], Load.fill
        monkeypatch.setattr(Load, "fill", fill)
        host.switch("wide-a.safetensors")
        assert freed == [True] * 3


@each_fork
@pytest.mark.parametrize("budget", ["0", "1"])
def test_a_build_reads_straight_into_the_tensors_that_the_model_keeps(kind, models, fills, budget):
    with start(kind, models) as host:
        host.select("a.safetensors", warmload_ram_budget=budget)
        getattr(host.sd_models, "forge_model_reload", lambda: None)()
        weights = host.module("warmload.hosts.forks.uploads").weights_of(host.model)
        destinations = [each for _, passed in fills for each in passed.values()]
        written = [each if isinstance(each, torch.Tensor) else each[0].tensor for each in destinations]
        assert len(written) == 4
        assert {tensor.data_ptr() for tensor in written} <= {weight.data_ptr() for weight in weights}
        assert host.readers.files_read == host.hashes.files_read == []
        assert host.last_load.bytes_read <= (models / "a.safetensors").stat().st_size


@each_fork
@needs_gpu_in_inference_mode
@pytest.mark.parametrize("has_room", [True, False])
def test_a_build_goes_straight_to_a_gpu_that_has_room(kind, models, gpu, has_room):
    expected = stock_images(kind, models, [("a.safetensors", None)])
    with start(kind, models, device=DEVICE) as host:
        host.module("modules.vram").free_bytes = 10**9 * has_room
        host.switch("b.safetensors")  # The GPU's self-check runs here.
        host.switch("wide-a.safetensors")
        gpu.reset_counts()
        host.select("a.safetensors")
        getattr(host.sd_models, "forge_model_reload", lambda: None)()
        weights = host.module("warmload.hosts.forks.uploads").weights_of(host.model)
        assert {weight.device == DEVICE for weight in weights} == {has_room}
        assert gpu.downloaded < 10_000  # Samples of values.
        assert kind != "forge" or len(host.module("backend.memory_management").current_loaded_models) == 3 * has_room
        assert [host.draw()] == expected


@each_fork
@pytest.mark.parametrize("where", ["doubles_weights", "doubles_in_layers", "doubles_in_engine"])
def test_a_host_that_converts_weights_gives_its_own_result(kind, models, where):
    def prepare(host):
        host.set(**{where: True})

    steps = [(f"{name}.safetensors", None) for name in ("a", "b", "wide-a", "a")]
    expected = stock_images(kind, models, steps, prepare)
    with start(kind, models, prepare=prepare) as host:
        assert images(host, steps) == expected


@each_forge
def test_earlier_layers_are_watched_again_once_a_setting_makes_the_host_convert_them(kind, models):
    def day(host):
        before = [host.switch(f"{name}.safetensors") for name in ("a", "wide-a", "b", "wide-b")]
        return before + [host.switch(f"{name}.safetensors", doubles_in_engine=True) for name in ("a", "b")]

    with start(kind, models, warmload=False) as host:
        expected = day(host)
    with start(kind, models) as host:
        assert day(host) == expected


@each_fork
def test_a_host_that_placeholders_do_not_suit_reads_the_file_itself(kind, models):
    def prepare(host):
        def build(name, state_dict, *arguments):
            [torch.nn.Parameter(tensor) for tensor in state_dict.values()]
            return usual(name, state_dict, *arguments)

        usual, host.layers.build = host.layers.build, build

    steps = [("a.safetensors", None), ("b.safetensors", 1)]
    expected = stock_images(kind, models, steps, prepare)
    with start(kind, models, prepare=prepare) as host:
        assert images(host, steps) == expected
        assert "could not be streamed" in " ".join(host.last_load.notes)


@each_forge
def test_a_failed_build_leaves_no_weights_on_the_shelf(kind, models, chosen):
    expected = stock_images(kind, models, [("a.safetensors", None)], **chosen)
    with start(kind, models) as host:
        host.switch("a.safetensors", **chosen)
        vae = host.model.first_stage_model
        with losing_the_drive():
            host.switch("wide-a.safetensors")
        assert (vae.conv_in.weight.numel(), host.adapter.service.held_files) == (0, frozenset())
        assert [host.switch("a.safetensors")] == expected


@pytest.mark.parametrize("name", ["{}.safetensors", "{}.gguf"])
@pytest.mark.parametrize("options", [{}, {"return_metadata": True}])
def test_neos_fast_refiner_is_streamed_cached_and_listed(models, chosen, name, options, reads):
    a, b = name.format("a"), name.format("b")
    outcomes = []
    for warmload in (False, True):
        with start("neo", models, warmload=warmload) as host:
            found = [host.switch(a, **chosen)]
            for each in (b, a, b, a):
                host.module("modules.fast_refiner").load_over(str(models / each), **options)
                found.append(host.draw())
            outcomes.append([*found, host.switch(b)])
            if warmload:
                loads = [(load.checkpoint, load.source) for load in host.adapter.service.log.reports]
                assert loads[::-1] == [(a, "disk"), (b, "disk"), *[(a, "ram"), (b, "ram")] * 2]
                assert host.readers.files_read == []
    assert outcomes[0] == outcomes[1]


def test_quantised_layers_are_not_refilled_after_a_refiner_that_neo_read_itself(models, chosen):
    with start("neo", models) as host:
        host.switch("scaled-a.safetensors", **chosen)
        host.module("modules.fast_refiner").load_over(str(models / "scaled-b.safetensors"), return_metadata=False)
        assert host.parts_built_for("scaled-b.safetensors") == ["unet"]
        copy = write(models.parent / "unlisted.safetensors", scaled_model(3))
        host.module("modules.fast_refiner").load_over(str(copy))
        assert host.parts_built_for("scaled-a.safetensors") == ["unet"]


def test_a_fast_refiner_that_fails_leaves_no_mixture(models):
    with start("neo", models) as host:
        before = host.switch("a.safetensors")
        with losing_the_drive():
            host.module("modules.fast_refiner").load_over(str(models / "b.safetensors"))
        assert host.builds_to("a.safetensors")
        assert (host.draw(), host.module("modules.sd_samplers_common").ORIGINAL_CHECKPOINT) == (before, None)
