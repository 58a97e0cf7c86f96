# The most accurate setting: the backbones that validation favours, the labels' names, and a dense
# head blended in where validation gains.
features:
  backbone: [google/siglip2-base-patch16-224, vit_small_patch14_dinov2.lvd142m, resnet18.a1_in1k]
  select: true
  text_encoder: Xenova/all-MiniLM-L6-v2  # sentence-transformers/all-MiniLM-L6-v2 in ONNX form
head:
  blend: true
