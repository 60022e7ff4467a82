# The tests of --model run the real llama.cpp on a real model.

TEST_PACKAGES += python3-venv
TOOLS += model-tools

model-tools: $(MARCOT_FIXTURES)/smollm2.gguf
	@scripts/conda llama 'llama.cpp=*=cpu*'

$(MARCOT_FIXTURES)/smollm2.gguf:
	@scripts/venv gguf gguf==0.19.0 huggingface_hub==2.8.0
	$(MARCOT_FIXTURES)/venv/gguf/bin/python scripts/model_fixture.py $@
