"""What people typed at SGLang and vLLM, after the program's name."""

LINES = {
    "minimax-m2": (
        "--model-path {path} --tp-size {ranks} --tool-call-parser minimax-m2 "
        "--reasoning-parser minimax-append-think --trust-remote-code --mem-fraction-static 0.85 "
        "--host 127.0.0.1 --port 0"
    ),
    "magistral-small": (
        "serve {path} --served-model-name Magistral-Small-2506 --tokenizer_mode mistral "
        "--config_format mistral --load_format mistral --tool-call-parser mistral --enable-auto-tool-choice "
        "--tensor-parallel-size {ranks} --gpu-memory-utilization 0.9 --max-model-len 131072 --port 0"
    ),
    "glm-5.2": (
        "--model-path {path} --quantization w4afp8 --disable-shared-experts-fusion --tp {ranks} "
        "--kv-cache-dtype fp8_e4m3 --reasoning-parser glm45 --tool-call-parser glm47 "
        "--context-length 1048576 --mem-fraction-static 0.85 --trust-remote-code --host 127.0.0.1 --port 0"
    ),
}
