"""A request and its infotext, which are alike in all four hosts."""

from modules import shared

saved = []  # The file name and infotext of each image.


class StableDiffusionProcessing:
    sd_model_hash = seeds = hr_checkpoint_info = refiner_checkpoint_info = None
    iteration, n_iter, prompt = 0, 1, "a lighthouse"

    def __init__(self, **fields):
        self.extra_generation_params, self.comments = {}, {}
        vars(self).update(fields)

    def comment(self, text):
        self.comments[text] = 1


class Processed:
    def __init__(self, p):
        self.sd_model_hash = p.sd_model_hash

    def infotext(self, p):
        from modules import processing

        return processing.create_infotext(p)


def describe(p):
    model_hash = p.sd_model_hash if shared.opts.add_model_hash_to_info else None
    fields = {"Steps": 1, "Model hash": model_hash, "Model": p.sd_model_name, **p.extra_generation_params}
    return f"{p.prompt}\n" + ", ".join(f"{name}: {value}" for name, value in fields.items() if value is not None)


def batches(p):
    """The model's name and hash are noted once, whatever is loaded later."""
    p.sd_model_name = shared.sd_model.sd_checkpoint_info.name_for_extra
    p.sd_model_hash = shared.sd_model.sd_model_hash
    if p.hr_checkpoint_info is not None:
        p.extra_generation_params["Hires checkpoint"] = p.hr_checkpoint_info.short_title
    for batch in range(p.n_iter):
        p.iteration = batch
        if shared.state.interrupted:
            return
        p.seeds = [batch]
        yield batch


def save(p):
    from modules import processing

    getattr(p, "postprocess_image", lambda: None)()
    infotext = processing.create_infotext(p)
    saved.append((shared.opts.samples_filename_pattern.format(p=p), infotext))
