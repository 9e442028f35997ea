# Hue-shift MNIST, tuned on its validation split. Trains on hues 0-120; test_b has the others.
data:
  source: mnist
  batch_size: 128
model:
  name: z2cnn
  group: hue3
optimizer:
  name: adamw
  lr: 0.02
  weight_decay: 0.05
  label_smoothing: 0.1
trainer:
  epochs: 3
  monitor: accuracy
