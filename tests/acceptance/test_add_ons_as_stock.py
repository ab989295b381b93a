import base64
import io
from pathlib import Path

import httpx
import pytest
from PIL import Image


def last_job(host):
    return host.get("/warmload/v1/jobs")[0]


def with_loras(host):
    names = [lora["name"] for lora in host.get("/sdapi/v1/loras") if not lora["name"].startswith(("trunc", "widen"))]
    tags = "".join(f"<lora:{name}:0.{5 + number}>" for number, name in enumerate(sorted(names)[:3]))
    return {"prompt": f"a lighthouse {tags}"} if names[1:] else pytest.skip("the hosts have fewer than two LoRAs")


def gradient():
    Image.linear_gradient("L").convert("RGB").save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def controlnets(host, *, truncated=False):
    try:
        names = [name for name in host.get("/controlnet/model_list")["model_list"] if name != "None"]
    except httpx.HTTPStatusError:
        names = []
    chosen = sorted(name for name in names if name.startswith("truncated-") == truncated)
    return chosen or pytest.skip("the hosts have no such ControlNet")


def with_units(*names):
    units = [{"enabled": True, "image": gradient(), "save_detected_map": False, "model": name} for name in names]
    return {"alwayson_scripts": {"controlnet": {"args": units}}}


def with_controlnet(host):
    return with_units(controlnets(host)[0])


def with_upscaler(host):
    names = [each["name"] for each in host.get("/sdapi/v1/upscalers") if each["name"].startswith("test-")]
    name = min(names or pytest.skip("the hosts have no upscaler named test-*"))
    hires = {"enable_hr": True, "hr_scale": 1.5, "hr_upscaler": name, "denoising_strength": 0.6}
    return hires | {"hr_additional_modules": ["Use same choices"]}


@pytest.mark.parametrize(
    ("role", "make"), [("lora", with_loras), ("controlnet", with_controlnet), ("upscaler", with_upscaler)]
)
def test_images_equal_stocks_before_and_after_a_switch(stock, warm, checkpoints, role, make):
    request, pictures, files = make(stock), [], set()
    for name in checkpoints[:2]:
        for host in stock, warm:
            host.select(name)
        pictures.append(stock.draw(**request))
        assert warm.draw(**request) == pictures[-1]
        job = last_job(warm)
        files |= {file["name"] for file in job["files"] if file["role"] == role}
        assert job["problems"] == []
        assert sum(phase["seconds"] for phase in job["phases"]) == pytest.approx(job["seconds"])
    without = stock.draw(**request | {"prompt": "a lighthouse", "alwayson_scripts": {}, "hr_upscaler": "None"})
    assert warm.draw(**request | {"prompt": "a lighthouse", "alwayson_scripts": {}, "hr_upscaler": "None"}) == without
    assert len({picture.pixels for picture in (*pictures, without)}) == 3
    assert files, "The host held these files already. Restart it."
    assert files <= {row["name"].rpartition("/")[2] for row in warm.get(f"/warmload/v1/models?role={role}")}


def test_a_broken_lora_is_named_and_leaves_no_trace(warm):
    names = [lora["name"] for lora in warm.get("/sdapi/v1/loras") if lora["name"].startswith("truncated-")]
    plain, good = warm.draw(), with_loras(warm)["prompt"]
    for name in names or pytest.skip("the hosts have no LoRA named truncated-*"):
        picture = warm.draw(f"{good}<lora:{name}:1>")
        (problem,) = last_job(warm)["problems"]
        assert name in problem
        assert name in picture.infotext.partition("Add-on errors")[2]
        assert picture.pixels == (plain if "any LoRA" in problem else warm.draw(good)).pixels
    assert warm.draw() == plain


def a_lora_file(host):
    tags = with_loras(host)["prompt"]
    return Path(min(lora["path"] for lora in host.get("/sdapi/v1/loras") if f"<lora:{lora['name']}:" in tags))


def test_a_lora_has_its_whole_effect_once_its_download_has_finished(warm):
    source = a_lora_file(warm)
    arriving, content = source.with_stem("arriving"), source.read_bytes()
    whole, plain = warm.draw(f"a lighthouse <lora:{source.stem}:1>"), warm.draw()
    try:
        arriving.write_bytes(content[:-1000])
        warm.post("/sdapi/v1/refresh-loras")
        assert warm.draw("a lighthouse <lora:arriving:1>").pixels == plain.pixels
        arriving.write_bytes(content)
        assert warm.draw("a lighthouse <lora:arriving:1>").pixels == whole.pixels
    finally:
        arriving.unlink()
        warm.post("/sdapi/v1/refresh-loras")


def test_the_user_is_told_if_a_lora_is_left_out_because_its_file_has_gone(warm):
    source = a_lora_file(warm)
    link, plain = source.with_stem("passing"), warm.draw()
    link.hardlink_to(source)
    try:
        warm.post("/sdapi/v1/refresh-loras")
        assert warm.draw("a lighthouse <lora:passing:1>").pixels != plain.pixels
    finally:
        link.unlink()
    picture = warm.draw("a lighthouse <lora:passing:1>")
    problems = last_job(warm)["problems"]
    warm.post("/sdapi/v1/refresh-loras")
    assert bool(problems) == (picture.pixels == plain.pixels)
    assert link.parent.name not in "".join(problems)


def test_a_broken_controlnet_is_named_with_the_units_that_it_takes_along(warm):
    good, broken = controlnets(warm)[0], controlnets(warm, truncated=True)[0]
    picture = warm.draw(**with_units(good, broken, good))
    (problem,) = last_job(warm)["problems"]
    assert broken.partition(" [")[0] in problem
    assert picture.pixels == warm.draw(**{} if "any ControlNet" in problem else with_units(good)).pixels


def test_img2img_with_a_newly_built_controlnet_equals_stocks(stock, warm, checkpoints):
    """Its encoder draws from torch's generator as the previous job, and then the build, have left it."""
    request = with_units(controlnets(stock)[-1]) | {"init_images": [gradient()], "steps": 2}
    for host in stock, warm:
        host.select(checkpoints[0])
        host.draw()
    assert warm.draw(**request) == stock.draw(**request)
