# The Go client.

TOOLS += go-tool
LINTS += lint-go
SUITES += test-go

GO_BIN := $(MARCOT_FIXTURES)/conda/go/bin
GO := CGO_ENABLED=0 GOTOOLCHAIN=local GOPROXY=off GOFLAGS=-buildvcs=false GOCACHE=$(MARCOT_FIXTURES)/go-cache $(GO_BIN)/go

go-tool:
	@scripts/conda go go-nocgo=1.26

lint-go: go-tool
	$(GO) -C sdk/go vet ./...
	! $(GO_BIN)/gofmt -l sdk/go | grep .
	$(GO) -C sdk/go run ./internal/generate ../../docs/openapi.json /dev/stdout | cmp - sdk/go/api.go || \
		{ echo 'sdk/go/api.go is out of date; run `make openapi`' >&2; exit 1; }

test-go: go-tool
	$(GO) -C sdk/go test -count=1 .
