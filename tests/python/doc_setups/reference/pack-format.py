import numpy as np

import tensord

image = np.zeros((3, 224, 224), "float32")
request = {"id": "r1", "texts": ["a cat"], "inputs": {"image": image}, "mask": None}
tensord.connect().put("request", tensord.pack(request))
