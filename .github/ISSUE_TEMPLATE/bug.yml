name: Bug report
description: A load is slow or fails, or an image differs from the one without Warmload.
labels: [bug]
body:
  - type: markdown
    attributes:
      value: If there is a message, search `docs/troubleshooting.md` for a few of its words first.
  - type: textarea
    id: what
    attributes:
      label: What happened?
      description: What you did, what you expected, and what you got. Link to the model if it is public.
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: Warmload's report
      description: >-
        After the problem, press **Copy report** at the bottom of the Warmload tab, and paste it here. For a slow load or a
        wrong image, press **Check this machine** first. Without the tab, run `run.py doctor` in the extension's folder with
        the web UI's Python, and paste its output. The report has the models' file names, but no paths, user names or prompts.
      placeholder: "## Warmload report"
    validations:
      required: true
  - type: dropdown
    id: without
    attributes:
      label: Does it also happen with Warmload off?
      description: Untick "Load checkpoints with Warmload" under Settings, Warmload. It applies at once.
      options: [Not tried, Only with Warmload, With and without it]
  - type: textarea
    id: console
    attributes:
      label: Console output and launch flags
      description: Any traceback, and flags such as `--medvram`. Remove passwords, prompts and private paths.
      render: text
