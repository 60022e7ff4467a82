// Package marcot is a client of `marcot serve --listen`. Each operation of the API is a method of [Client].
package marcot

//go:generate go run ./internal/generate ../../docs/openapi.json api.go

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"unicode/utf8"
)

const lines = "application/x-ndjson"

// Client calls one server. It is safe for concurrent use.
type Client struct {
	URL   string
	Token string
	// HTTP is http.DefaultClient if it is nil. A call lasts as long as its command, so give it no timeout.
	HTTP *http.Client
}

// FromEnv reads MARCOT_HOST and MARCOT_TOKEN.
func FromEnv() (*Client, error) {
	client := &Client{URL: os.Getenv("MARCOT_HOST"), Token: os.Getenv("MARCOT_TOKEN")}
	if client.URL == "" || client.Token == "" {
		return nil, errors.New("marcot: set MARCOT_HOST and MARCOT_TOKEN to those of `marcot serve --listen`")
	}
	return client, nil
}

func (e *Error) Error() string {
	if e.Hint == "" {
		return e.Message
	}
	return e.Message + " (" + e.Hint + ")"
}

// Text is a path or an argument. It may hold any bytes.
type Text string

// Size is a number of bytes.
type Size uint64

// Span is a number of seconds.
type Span float64

// Signal is a name such as "TERM", or a number in digits.
type Signal string

// Argv makes a command's arguments.
func Argv(words ...string) []Text {
	argv := make([]Text, len(words))
	for i, word := range words {
		argv[i] = Text(word)
	}
	return argv
}

type binaryText struct {
	Base64 []byte `json:"base64"`
}

func (t Text) MarshalJSON() ([]byte, error) {
	if utf8.ValidString(string(t)) {
		return json.Marshal(string(t))
	}
	return json.Marshal(binaryText{[]byte(t)})
}

func (t *Text) UnmarshalJSON(data []byte) error {
	var binary binaryText
	if json.Unmarshal(data, &binary) != nil {
		return json.Unmarshal(data, (*string)(t))
	}
	*t = Text(binary.Base64)
	return nil
}

// Format keeps the value out of logs.
func (SecretValue) Format(f fmt.State, _ rune) { fmt.Fprint(f, "<secret>") }

// Format keeps the value out of logs.
func (Password) Format(f fmt.State, _ rune) { fmt.Fprint(f, "<secret>") }

type call struct {
	feed     func(context.Context, *json.Encoder) error
	handlers []func(Event) error
	key      string
}

// CallOption gives a call its input, or takes its events, which are otherwise dropped.
type CallOption func(*call)

// WithInput sends all of r as stdin or as an upload, and then its end.
func WithInput(r io.Reader) CallOption {
	feed := func(_ context.Context, out *json.Encoder) error {
		buffer := make([]byte, 128<<10)
		for {
			n, err := r.Read(buffer)
			if n > 0 {
				if err := out.Encode(Input{Type: "data", Data: buffer[:n]}); err != nil {
					return err
				}
			}
			if err == io.EOF {
				return out.Encode(Input{Type: "end"})
			} else if err != nil {
				return err
			}
		}
	}
	return func(c *call) { c.feed = feed }
}

// WithInputs sends data, sizes of a terminal and signals, until the channel is closed.
func WithInputs(inputs <-chan Input) CallOption {
	feed := func(ctx context.Context, out *json.Encoder) error {
		for {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case input, open := <-inputs:
				if !open {
					return nil
				} else if err := out.Encode(input); err != nil {
					return err
				}
			}
		}
	}
	return func(c *call) { c.feed = feed }
}

// WithEvents hands over each event as it comes. An error ends the call.
func WithEvents(handle func(Event) error) CallOption {
	return func(c *call) { c.handlers = append(c.handlers, handle) }
}

// WithOutput writes a command's two streams, or to stdout the content of a file. Either may be nil.
func WithOutput(stdout, stderr io.Writer) CallOption {
	return WithEvents(func(event Event) (err error) {
		to := stdout
		if event.Stream == StdioStderr {
			to = stderr
		}
		if to != nil && len(event.Data) > 0 {
			_, err = to.Write(event.Data)
		}
		return err
	})
}

// WithIdempotencyKey makes it safe to repeat a Create or a Fork.
func WithIdempotencyKey(key string) CallOption {
	return func(c *call) { c.key = key }
}

func invoke[Reply any](ctx context.Context, c *Client, name string, args any, options []CallOption) (reply Reply, err error) {
	var call call
	for _, option := range options {
		option(&call)
	}
	first, err := json.Marshal(args)
	if err != nil {
		return reply, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var body io.Reader = bytes.NewReader(append(first, '\n'))
	if call.feed != nil {
		rest, pipe := io.Pipe()
		context.AfterFunc(ctx, func() { rest.Close() })
		body = io.MultiReader(body, rest)
		go func() {
			if err := call.feed(ctx, json.NewEncoder(pipe)); err != nil {
				cancel(err)
			} else {
				pipe.Close()
			}
		}()
	}
	request, err := http.NewRequestWithContext(ctx, "POST", strings.TrimRight(c.URL, "/")+"/v1/"+name, body)
	if err != nil {
		return reply, err
	}
	request.Header = http.Header{"Authorization": {"Bearer " + c.Token}, "Accept": {lines}, "Content-Type": {lines}}
	if call.key != "" {
		request.Header.Set("Idempotency-Key", call.key)
	}
	response, err := cmp.Or(c.HTTP, http.DefaultClient).Do(request)
	if err != nil {
		return reply, cmp.Or(context.Cause(ctx), err)
	}
	defer response.Body.Close()
	for decoder := json.NewDecoder(response.Body); ; {
		var line struct {
			Event *Event
			Data  json.RawMessage
			Error *Error
		}
		if err := decoder.Decode(&line); err != nil {
			cut := fmt.Errorf("marcot: %s got no reply (%s): %w", name, response.Status, err)
			return reply, cmp.Or(context.Cause(ctx), cut)
		}
		if line.Event != nil {
			for _, handle := range call.handlers {
				if err := handle(*line.Event); err != nil {
					return reply, err
				}
			}
		} else if line.Error != nil || line.Data != nil {
			// Only a body that was read to its end leaves the connection for the next call.
			io.Copy(io.Discard, response.Body)
			if line.Error != nil {
				return reply, line.Error
			}
			return reply, json.Unmarshal(line.Data, &reply)
		}
	}
}
