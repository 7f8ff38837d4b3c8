moejit_test(models_test unit SOURCES config_test.cpp presets_test.cpp quantization_test.cpp shard_test.cpp USES moejit_models)
