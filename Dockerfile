FROM python:3.11-slim AS build
RUN python -m venv /opt/drainer
# Pinned and hashed; docs/development.md says how to refresh it.
COPY requirements.txt /src/
RUN /opt/drainer/bin/pip install --no-cache-dir --require-hashes -r /src/requirements.txt
COPY pyproject.toml README.md /src/
COPY drainer /src/drainer
COPY webhooks /src/webhooks
RUN /opt/drainer/bin/pip install --no-cache-dir --no-deps /src

FROM python:3.11-slim
COPY --from=build /opt/drainer /opt/drainer
ENV PATH=/opt/drainer/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8080 8443 9090
ENTRYPOINT ["drainer"]
CMD ["run"]
