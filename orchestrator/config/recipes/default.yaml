# Images: VGG16 vectors, label clusters, a kernel head, tuned thresholds.
# Tables: a few general models, of which validation keeps the best.
method: auto
