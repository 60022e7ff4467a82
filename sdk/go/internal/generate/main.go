// Generate writes the client's types and methods from the OpenAPI document: generate DOCUMENT OUTPUT.
package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"go/format"
	"log"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
)

type schema struct {
	Ref                         string `json:"$ref"`
	Description, Format         string
	Type, Const, Default        any
	Enum, Required              []string
	OneOf, AnyOf                []*schema
	Properties                  map[string]*schema
	Items, AdditionalProperties *schema
}

// A schema may also be true or false.
func (s *schema) UnmarshalJSON(data []byte) error {
	type plain schema
	if data[0] != '{' {
		return nil
	}
	return json.Unmarshal(data, (*plain)(s))
}

type body struct {
	Content map[string]struct{ Schema *schema }
}

var document struct {
	Paths map[string]struct {
		Post *struct {
			OperationID, Description string
			RequestBody              body
			Responses                map[string]body
		}
	}
	Components struct{ Schemas map[string]*schema }
}

var (
	byHand   = []string{"Line", "Signal", "Size", "Span", "Text"}
	capitals = strings.Fields("ca cpu dns gid http id pid sha256 tcp ttl udp uid url vm")
)

func exported(name string) string {
	var words []string
	for word := range strings.SplitSeq(name, "_") {
		if slices.Contains(capitals, word) {
			word = strings.ToUpper(word)
		}
		words = append(words, strings.ToUpper(word[:1])+word[1:])
	}
	return strings.Join(words, "")
}

func comment(text string) string {
	if text == "" {
		return ""
	}
	return "// " + strings.ReplaceAll(text, "\n", "\n// ") + "\n"
}

func (s *schema) resolved() *schema {
	if s.Ref == "" {
		return s
	}
	return document.Components.Schemas[path.Base(s.Ref)]
}

// is tells whether all its values but null are of this JSON type.
func (s *schema) is(kind string) bool {
	s = s.resolved()
	if all := slices.Concat(s.OneOf, s.AnyOf); all != nil {
		return !slices.ContainsFunc(all, func(it *schema) bool { return !it.is(kind) && it.Type != "null" })
	}
	return s.Type == kind || fmt.Sprint(s.Type) == "["+kind+" null]"
}

// goType gives a pointer wherever Go's zero value could not also stand for a value that is left out.
func (s *schema) goType() string {
	name, nullable := "any", strings.HasSuffix(fmt.Sprint(s.Type), " null]") || s.Default == true
	switch {
	case len(s.AnyOf) == 2 && s.AnyOf[1].Type == "null":
		name, nullable = s.AnyOf[0].goType(), true
	case s.Ref != "":
		name = path.Base(s.Ref)
	case s.is("array"):
		return "[]" + s.Items.goType()
	case s.is("object") && s.Properties != nil:
		return "struct {\n" + s.fields() + "}"
	case s.is("object"):
		return "map[string]" + cmp.Or(s.AdditionalProperties, &schema{}).goType()
	case s.Format == "date-time":
		name = "time.Time"
	case s.is("string"):
		name = "string"
	case s.is("boolean"):
		name = "bool"
	case s.is("integer"):
		name = s.Format
	case s.is("number"):
		name = "float64"
	}
	if nullable && !s.is("string") && name != "Text" && name != "Signal" {
		return "*" + name
	}
	return name
}

// fields are an object's, or for a union those of all its variants.
func (s *schema) fields() string {
	all, tags := map[string][]*schema{}, map[string][]string{}
	for _, variant := range append([]*schema{s}, s.OneOf...) {
		for _, part := range slices.Compact([]*schema{variant, variant.resolved()}) {
			for key, field := range part.Properties {
				all[key] = append(all[key], field)
				if field.Const != nil {
					tags[key] = append(tags[key], fmt.Sprint(field.Const))
				}
			}
		}
	}
	var out strings.Builder
	for _, key := range slices.Sorted(maps.Keys(all)) {
		first := all[key][0]
		name, kind, about, omit := exported(key), first.goType(), first.Description, ",omitzero"
		for _, other := range all[key][1:] {
			about = ""
			switch bare := strings.TrimPrefix(kind, "*"); {
			case strings.TrimPrefix(other.goType(), "*") == bare:
			case other.is("string") && first.is("string") && kind != "any":
				kind = "string"
			default:
				kind = "any"
			}
		}
		if stem, binary := strings.CutSuffix(key, "_base64"); binary {
			name, kind = exported(stem), "[]byte"
			if all[stem] != nil {
				name, about = name+"Bytes", "The exact bytes, if they are not UTF-8."
			}
		}
		if tags[key] != nil {
			about = "Says which other fields are set: " + strings.Join(tags[key], ", ") + "."
		}
		if slices.Contains(s.Required, key) {
			omit = ""
		}
		fmt.Fprintf(&out, "%s%s %s `json:\"%s%s\"`\n", comment(about), name, kind, key, omit)
	}
	return out.String()
}

func (s *schema) declaration(name string) string {
	if !s.is("string") {
		if s.is("object") {
			return fmt.Sprintf("type %s struct {\n%s}\n", name, s.fields())
		}
		return fmt.Sprintf("type %s = %s\n", name, s.goType())
	}
	values := ""
	for _, variant := range append([]*schema{s}, s.OneOf...) {
		words := variant.Enum
		if word, single := variant.Const.(string); single {
			words, values = []string{word}, values+comment(variant.Description)
		}
		for _, word := range words {
			values += fmt.Sprintf("%s%s %s = %q\n", name, exported(word), name, word)
		}
	}
	if values != "" {
		values = "\nconst (\n" + values + ")\n"
	}
	return fmt.Sprintf("type %s string\n%s", name, values)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	must(0, json.Unmarshal(must(os.ReadFile(os.Args[1])), &document))
	out := bytes.NewBufferString("// Code generated from docs/openapi.json by `make openapi`. DO NOT EDIT.\n\n")
	out.WriteString("package marcot\n\nimport (\n\"context\"\n\"time\"\n)\n")
	for _, place := range slices.Sorted(maps.Keys(document.Paths)) {
		if post := document.Paths[place].Post; post != nil {
			request := post.RequestBody.Content["application/json"].Schema.goType()
			reply := post.Responses["200"].Content["application/json"].Schema.Properties["data"].goType()
			fmt.Fprintf(out, "\n%s", comment(request+" is the operation `"+post.OperationID+"`. "+post.Description))
			fmt.Fprintf(out, "func (c *Client) %s(ctx context.Context, request %[1]s, options ...CallOption) (%s, error) {\n", request, reply)
			fmt.Fprintf(out, "return invoke[%s](ctx, c, %q, request, options)\n}\n", reply, post.OperationID)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(document.Components.Schemas)) {
		if s := document.Components.Schemas[name]; !slices.Contains(byHand, name) {
			fmt.Fprintf(out, "\n%s%s", comment(s.Description), s.declaration(name))
		}
	}
	must(0, os.WriteFile(os.Args[2], must(format.Source(out.Bytes())), 0o666))
}
