FROM --platform=$BUILDPLATFORM golang:1.26 AS build
ARG TARGETOS TARGETARCH
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -ldflags="-s -w" -o spez ./cmd/spez

# Root certificates and time zones, and no shell.
FROM gcr.io/distroless/static-debian13:nonroot
COPY --from=build /src/spez /usr/local/bin/spez
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 9010
ENTRYPOINT ["spez"]
CMD ["run"]
