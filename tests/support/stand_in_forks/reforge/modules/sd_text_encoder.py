from types import SimpleNamespace

from modules import checkpoints

current_text_encoder_option = current_text_encoder = None
text_encoder_options = [
    SimpleNamespace(label=f"TE: {name}", model_name=info.model_name, te_info=info, create_text_encoder=SimpleNamespace)
    for name, info in checkpoints.checkpoints_list.items()
]
