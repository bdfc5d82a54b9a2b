"""Images with boxes, in the layouts of COCO, YOLO and Pascal VOC."""
