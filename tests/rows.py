"""The engine's rows, made without a task."""

from dlmsteer.engine.jobs import Job, appending
from dlmsteer.engine.runner import Runner
from dlmsteer.options import Options, resolve


def rows_for(model, prompts, steering=(), preset="paper", **settings):
    backbone = model._backbone
    config, runner = resolve(Options(preset=preset, **settings), backbone), Runner(backbone)
    before, after = backbone.frame(chat=False)
    canvases = [
        appending(before + backbone.vocabulary.encode(prompt), config.max_new_tokens, after, config)
        for prompt in prompts
    ]
    controls = runner.bind(steering, config)
    return [runner.sequence(Job(canvas, config, controls, (0, number))) for number, canvas in enumerate(canvases)]
