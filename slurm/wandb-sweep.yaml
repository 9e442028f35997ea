# A W&B sweep:  wandb sweep wandb-sweep.yaml,  then  wandb agent SWEEP_ID  on each machine.
# Each trial gets its own run folder, because the default name follows the experiment.
project: lit-ceq
method: bayes
metric:
  name: val/best
  goal: maximize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.002
    max: 0.05
  model.group:
    values: [hue3, hue4]
command: [lit-ceq, train, mnist, "${args_no_hyphens}"]
