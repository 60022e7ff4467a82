package marcot

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"
)

var client = &Client{Token: "a-token-for-tests"}

// The tests share one real server, from the program that MARCOT_BIN names.
func TestMain(m *testing.M) {
	home := must(os.MkdirTemp("", "marcot-go-"))
	defer os.RemoveAll(home)
	server := exec.Command(os.Getenv("MARCOT_BIN"), "serve", "--listen", "0", "--backend", "namespace")
	server.Env, server.Stderr = append(os.Environ(), "MARCOT_HOME="+home, "MARCOT_TOKEN="+client.Token), os.Stderr
	printed := bufio.NewReader(must(server.StdoutPipe()))
	must(0, server.Start())
	defer server.Wait()
	defer server.Process.Signal(os.Interrupt)
	client.URL = strings.TrimSpace(must(printed.ReadString('\n')))
	m.Run()
	for _, left := range must(client.List(context.Background(), List{All: true})).Sandboxes {
		client.Remove(context.Background(), Remove{Sandbox: left.Name, Force: true})
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}

func generic(value any) (out any) {
	must(0, json.Unmarshal(must(json.Marshal(value)), &out))
	return out
}

// holds compares objects by the keys that want has, and takes a field that was left out for a zero value.
func holds(got, want any) bool {
	switch want := want.(type) {
	case map[string]any:
		fields, _ := got.(map[string]any)
		for key, value := range want {
			if !holds(fields[key], value) {
				return false
			}
		}
		return true
	case []any:
		items, _ := got.([]any)
		for i := range min(len(items), len(want)) {
			if !holds(items[i], want[i]) {
				return false
			}
		}
		return len(items) == len(want)
	}
	return got == want || got == nil && reflect.ValueOf(want).IsZero()
}

// method finds the typed method for an operation, so that the scenarios test the generated types too.
func method(operation string) reflect.Value {
	source := string(must(os.ReadFile("api.go")))
	before, _, _ := strings.Cut(source, " is the operation `"+operation+"`")
	return reflect.ValueOf(client).MethodByName(before[strings.LastIndex(before, " ")+1:])
}

func step(t *testing.T, text string, saved map[string]string) {
	var step struct {
		Op           string
		Args         json.RawMessage
		Input, Data  *string
		Error        Code
		Reply, Event any
		Save         map[string]string
	}
	for name, value := range saved {
		text = strings.ReplaceAll(text, "{{"+name+"}}", value)
	}
	// In Go a size is always a number.
	must(0, json.Unmarshal([]byte(strings.ReplaceAll(text, `"256M"`, "268435456")), &step))
	call, data, seen := method(step.Op), new(strings.Builder), step.Event == nil
	request, decoder := reflect.New(call.Type().In(1)), json.NewDecoder(bytes.NewReader(step.Args))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(request.Interface()); err != nil {
		// What the server must refuse may not even fit the types.
		if step.Error != CodeInvalidArgument {
			t.Fatal(text, err)
		}
		return
	}
	options := []CallOption{WithOutput(data, nil), WithEvents(func(event Event) error {
		seen = seen || holds(generic(event), step.Event)
		return nil
	})}
	if step.Input != nil {
		options = append(options, WithInput(strings.NewReader(*step.Input)))
	}
	results := call.CallSlice([]reflect.Value{reflect.ValueOf(t.Context()), request.Elem(), reflect.ValueOf(options)})
	reply, failure := generic(results[0].Interface()), new(Error)
	if err, _ := results[1].Interface().(error); err != nil && !errors.As(err, &failure) {
		t.Fatal(text, err)
	}
	wrongData := step.Data != nil && *step.Data != data.String()
	if failure.Code != step.Error || !seen || wrongData || step.Reply != nil && !holds(reply, step.Reply) {
		t.Fatalf("%s\ngave %v, error %q, data %q, the event: %v", text, reply, failure, data, seen)
	}
	for name, path := range step.Save {
		value := reply
		for key := range strings.SplitSeq(path, ".") {
			if index, err := strconv.Atoi(key); err == nil {
				value = value.([]any)[index]
			} else {
				value = value.(map[string]any)[key]
			}
		}
		saved[name] = fmt.Sprint(value)
	}
}

func TestScenarios(t *testing.T) {
	var scenarios map[string][]json.RawMessage
	must(0, json.Unmarshal(must(os.ReadFile("../scenarios.json")), &scenarios))
	for name, steps := range scenarios {
		t.Run(name, func(t *testing.T) {
			saved := map[string]string{}
			for _, text := range steps {
				step(t, string(text), saved)
			}
		})
	}
}

func create(t *testing.T, options ...CallOption) string {
	return must(client.Create(t.Context(), Create{Image: "builtin:busybox"}, options...)).Name
}

func TestInputAndOutputTakeTurns(t *testing.T) {
	inputs, heard := make(chan Input, 2), ""
	command := Command{Argv: Argv("sh", "-c", `printf %s "$0"; cat`, "\xff"), Stdin: true}
	answer := WithEvents(func(event Event) error {
		if heard += string(event.Data); heard == "\xff" {
			inputs <- Input{Type: "data", Data: []byte("\x00answer")}
			close(inputs)
		}
		return nil
	})
	result := must(client.Exec(t.Context(), Exec{Sandbox: create(t), Command: command}, WithInputs(inputs), answer))
	if heard != "\xff\x00answer" || *result.ExitCode != 0 || result.Node == "" {
		t.Fatalf("%q, %+v", heard, result)
	}
}

func TestInputThatFailsWritesNothing(t *testing.T) {
	at, broken := Place{Sandbox: create(t), Path: "/half"}, errors.New("broken")
	input := WithInput(io.MultiReader(strings.NewReader("half"), iotest.ErrReader(broken)))
	_, wrote := client.WriteFile(t.Context(), WriteFile{At: at}, input)
	_, found := client.StatFile(t.Context(), StatFile{At: at})
	if missing := new(Error); wrote != broken || !errors.As(found, &missing) || missing.Code != CodeNotFound {
		t.Fatal(wrote, found)
	}
}

func TestAContextEndsACall(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	request := Exec{Sandbox: create(t), Command: Command{Argv: Argv("sleep", "1000"), Stdin: true}}
	_, err := client.Exec(ctx, request, WithInputs(nil), WithEvents(func(Event) error { cancel(); return nil }))
	if !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}

func TestOneKeyMakesOneSandbox(t *testing.T) {
	if key := WithIdempotencyKey("key"); create(t, key) != create(t, key) {
		t.Fatal("there are two")
	}
}

func TestAWrongTokenIsNamedAndASecretIsNot(t *testing.T) {
	_, err := (&Client{URL: client.URL, Token: "wrong"}).List(t.Context(), List{})
	printed := fmt.Sprintf("%v %#v", cmp.Or(err, io.EOF), Login{Password: "hidden"})
	if !strings.Contains(printed, "the token is wrong") || strings.Contains(printed, "hidden") {
		t.Fatal(printed)
	}
}
