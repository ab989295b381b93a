def load_state_dict(model, sd):
    model.load_state_dict(sd, strict=False)
