import tensord

tensord.save({"transformer.wte.weight": tensord.zeros((4, 4))}, "model.safetensors")
