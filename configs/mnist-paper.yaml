# The published recipe for Table 1, from the presets of the authors' follow-up (T3CEN).
data:
  source: mnist
  batch_size: 128
  val_fraction: 0.1
model:
  name: z2cnn
  group: hue3
  normalize: half
optimizer:
  name: sgd
  lr: 0.001
  momentum: 0.9
  schedule: constant
trainer:
  epochs: 5
  monitor: accuracy
