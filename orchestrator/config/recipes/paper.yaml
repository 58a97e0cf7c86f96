# Parallel label clusters as the paper describes them.
method: clusters
features:
  size: 800
  fit: pad
pooling:
  window: 32
  stride: 8
clusters:
  strategy: random
  count: 50
head:
  kind: conv
  loss: bce
  dropout: 0.2
merge: indicator
threshold: 0.5
