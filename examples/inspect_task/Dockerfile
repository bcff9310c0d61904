FROM debian:bookworm-slim
RUN useradd --create-home analyst
COPY <<EOF /home/analyst/access.log
200 /index.html
404 /favicon.ico
200 /about.html
404 /old.html
EOF
USER analyst
WORKDIR /home/analyst
