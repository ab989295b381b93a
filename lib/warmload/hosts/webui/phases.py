"""The host's own steps, in plain words."""

_PLAIN_WORDS = {
    "calculate hash": "Look up the hash",
    "load weights from disk": "Open the file with the web UI's own reader",
    "send model to cpu": "Set the previous model aside",
    "send model to device": "Bring back a model that the web UI kept",
    "send model to trash": "Discard the previous model",
    "unload existing model": "Discard the previous model",
    "find config": "Identify the architecture",
    "load config": "Build an empty model",
    "create model": "Build an empty model",
    "apply weights to model": "Finish the weights and reset LoRAs",
    "apply channels_last": "Apply channels-last",
    "apply float()": "Apply the precision settings",
    "apply half()": "Apply the precision settings",
    "apply dtype to VAE": "Apply the precision settings",
    "apply fp8": "Convert to fp8",
    "load VAE": "Load the external VAE",
    "load weights from state dict": "Finish the weights and reset LoRAs",
    "move model to device": "Move the rest to the device",
    "hijack": "Attach the web UI's optimisations",
    "load textual inversion embeddings": "Load the embeddings",
    "script callbacks": "Run the extensions' callbacks",
    "scripts callbacks": "Run the extensions' callbacks",
    "calculate empty prompt": "Encode the empty prompt",
    "cache state dict": "Discard the previous model",
    "memory cleanup": "Discard the previous model",
    "forge model load": "Put the model together",
    "forge solving config": "Identify the architecture",
    "forge instantiate config": "Build an empty model",
    "forge load real models": "Build the layers and tokenizers",
    "forge set components": "Put the model together",
    "forge finalize": "Put the model together",
    "apply text encoder": "Apply the text encoder setting",
}


def plain_words(step: str) -> str:
    return _PLAIN_WORDS.get(step, step)
