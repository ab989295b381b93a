name: Check of my machine
description: Share how Warmload does on your GPU and disk. It helps most from Windows, a hard disk or a NAS, also if all passed.
title: "Machine: "
labels: [machine]
body:
  - type: textarea
    id: result
    attributes:
      label: The check's result
      description: >-
        Press **Check this machine** near the bottom of the Warmload tab, wait for up to two minutes, press **Copy result**,
        and paste it here. Without the tab, run `run.py doctor` in the extension's folder with the web UI's Python, and
        paste its output. The result has the models' file names, but no paths, user names or prompts.
      placeholder: "## Warmload report"
    validations:
      required: true
  - type: textarea
    id: remarks
    attributes:
      label: What the check cannot see
      description: The make of the drive or NAS and how it is connected, the GPU's driver, any overclocking, and launch flags.
