moejit_module(models
  SOURCES config.cpp families.cpp layer_kinds.cpp model.cpp module_rules.cpp node.cpp presets.cpp quantization.cpp
    schemes.cpp shard.cpp
  USES moejit_codegen moejit_importing nlohmann_json::nlohmann_json)
