# Both routers, as their makers publish them. The entry point chooses one.
FROM python:3.12-slim
RUN pip install --no-cache-dir sglang-router==0.3.2 vllm-router==0.1.17
USER 1000:1000
EXPOSE 30000
ENTRYPOINT ["sglang-router", "launch"]
