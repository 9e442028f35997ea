# H&E patches from one laboratory, for a model that holds up on another's: set data.root.
data:
  source: folder
  batch_size: 16
  augment: [hflip, rot90, "grayscale:0.7", gamma, sharpness]
model:
  name: timm/convnext_tiny.fb_in22k
  pretrained: true
  drop_stages: 1
  group: p4m
  frame: familiar
optimizer:
  name: adamw
  lr: 0.0001
  head_lr_factor: 10
  weight_decay: 0.05
  warmup: 0.1
  label_smoothing: 0.1
trainer:
  max_steps: 600
  val_every_n_steps: 300
  one_turn: true
