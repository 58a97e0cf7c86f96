# The quickest setting that keeps up with the usual libraries.
method: clusters
features:
  backbone: resnet18.a1_in1k
head:
  landmarks: 4096
  linear: wide
