from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).save_pretrained("base")
for folder in ("french", "legal"):
    config = LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
    get_peft_model(GPT2LMHeadModel.from_pretrained("base"), config).save_pretrained(folder)
