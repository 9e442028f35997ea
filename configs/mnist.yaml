# Hue-shift MNIST, tuned on its validation split. Trains on hues 0-120; test_b has the others.
data:
  source: mnist
  batch_size: 128
model:
  name: z2cnn
  group: hue3
optimizer:
  name: adamw
  lr: 0.04
  weight_decay: 0.02
  label_smoothing: 0.2
trainer:
  epochs: 4
  monitor: accuracy
