moejit_machine_tests(import SOURCES checkpoint.cpp import_test.cpp model.cpp USES moejit_importing moejit_reference)
