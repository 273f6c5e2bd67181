import tensord

client = tensord.connect()
