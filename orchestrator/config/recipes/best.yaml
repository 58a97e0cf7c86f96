# The most accurate setting: two backbones, and a dense head blended in where validation gains.
features:
  backbone: [resnet18.a1_in1k, vit_small_patch14_dinov2.lvd142m]
head:
  blend: true
