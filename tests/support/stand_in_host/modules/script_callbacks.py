settings, tabs, app_started, unloaded, model_loaded = [], [], [], [], []

on_ui_settings = settings.append
on_ui_tabs = tabs.append
on_app_started = app_started.append
on_script_unloaded = unloaded.append


def model_loaded_callback(model):
    for callback in model_loaded:
        callback(model)
