FROM python:3.15-slim AS build
# Comma-separated optional dependency groups: mqtt, parquet.
ARG EXTRAS=mqtt
WORKDIR /src
RUN python -m venv /opt/cofit
# Dependencies are installed in a separate layer, so a code change does not download them again.
COPY pyproject.toml ./
RUN python -c "import sys, tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *(r for e in sys.argv[1].split(',') if e for r in p['optional-dependencies'][e]), sep='\n')" \
    "$EXTRAS" > requirements.txt && /opt/cofit/bin/pip install --no-cache-dir -r requirements.txt
COPY . .
RUN /opt/cofit/bin/pip install --no-cache-dir --no-deps .

FROM python:3.15-slim
ARG USER_ID=10001
# A new volume inherits its owner from the directory that it is mounted on.
RUN useradd --uid $USER_ID --non-unique --no-log-init --home-dir /state cofit && \
    install -d -o cofit -g cofit -m 700 /state /state/output /keys
COPY --from=build /opt/cofit /opt/cofit
ENV PATH=/opt/cofit/bin:$PATH COFIT_STATE=/state
USER $USER_ID
WORKDIR /state
ENTRYPOINT ["cofit"]
CMD ["--help"]
