moejit_test(models_test unit SOURCES models_test.cpp USES moejit_models)
