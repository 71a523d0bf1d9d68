package archive

import (
	"bytes"
	"compress/flate"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/linkedin/goavro/v2"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestParseLocation(t *testing.T) {
	for text, want := range map[string]string{
		"bucket": "gs://bucket", "gs://bucket/": "gs://bucket", " gs://my_b.example/a/b// ": "gs://my_b.example/a/b", "bucket/é x": "gs://bucket/é x",
		"": "no bucket", "gs://": "3 to 63", "ab": "3 to 63", "Bucket": "lower-case", "gs:/bucket": "only Cloud Storage", "https://host/b": "only Cloud Storage",
		strings.Repeat("b", 64): "3 to 63", "bucket/../x": `".."`, "bucket//x": "empty", "bucket/a\nb": "control", "bucket/*": "#[]*?",
		"bucket/" + strings.Repeat("p", 401): "over 400",
	} {
		l, err := ParseLocation(text)
		if valid := strings.HasPrefix(want, "gs://"); valid && (err != nil || l.String() != want) || !valid && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%.40q: got %v, %v; want %s", text, l, err, want)
		}
	}
}

// sample returns a container with a row for each name.
func sample(names ...string) []byte {
	row := must(avro.NewSchema("", "Orders", []avro.Column{{Name: "ID", Type: "INT64", Key: true}, {Name: "Name", Type: "STRING(MAX)", Nullable: true}}))
	schema := avro.NewArchive(row)
	var blocks Blocks
	for i, name := range names {
		data := must(row.Append(nil, event.JSON, []*structpb.Value{structpb.NewStringValue(fmt.Sprint(i)), structpb.NewStringValue(name)}))
		blocks.Add(must(schema.Append(nil, &event.Event{
			ID: fmt.Sprint("id", i), Op: event.Update, CommitTime: time.Date(2026, 3, 1, 12, 0, i, 1000, time.UTC), Format: event.JSON, Data: data,
		})))
	}
	return blocks.container(Kind{Schema: schema, Format: event.JSON})
}

func scan(file []byte) (lines []string, err error) {
	err = new(Scanner).Scan("", bytes.NewReader(file), func(k Kind, e event.Event) error {
		row, err := k.Schema.Schema().Convert(nil, k.Format, e.Format, e.Data)
		lines = append(lines, fmt.Sprintf("%s %s %s %s %.60s", e.Table, e.ID, e.Op, e.CommitTime.Format(time.RFC3339Nano), row))
		return err
	})
	return lines, err
}

// The fixture is what the first release wrote. Never regenerate it.
func TestFixture(t *testing.T) {
	lines, err := scan(must(os.ReadFile("testdata/v1.avro")))
	const want = `Orders id0 update 2026-03-01T12:00:00.000001Z {"ID":0,"Name":{"string":"tea"}}
Orders id1 update 2026-03-01T12:00:01.000001Z {"ID":1,"Name":{"string":"café"}}`
	if got := strings.Join(lines, "\n"); got != want || err != nil {
		t.Errorf("got %v and:\n%s", err, got)
	}
}

// A function that named an event differently would store its repeats again.
func TestEventObjectName(t *testing.T) {
	var kind Kind
	if err := new(Scanner).Scan("", bytes.NewReader(sample("a")), func(k Kind, _ event.Event) error { kind = k; return nil }); err != nil {
		t.Fatal(err)
	}
	got := Location{Prefix: "p/"}.EventObject(Record{Kind: kind, ID: "abc", CommitTime: time.Date(2026, 3, 1, 23, 0, 0, 0, time.FixedZone("", -7200))}).Name
	if want := "p/spez_table=Orders/spez_date=2026-03-02/ba7816bf8f01cfea414140de5dae2223.avro"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestBlocksStaySmallAndEveryCutIsNoticed(t *testing.T) {
	big := strings.Repeat("x", 400<<10)
	file := sample(big, big, big, big, big)
	ocf := must(goavro.NewOCFReader(bytes.NewReader(file)))
	var blocks []int64
	for ocf.Scan() {
		blocks = append(blocks, ocf.RemainingBlockItems())
		ocf.SkipThisBlockAndReset()
	}
	if fmt.Sprint(blocks) != "[2 2 1]" || len(file) > 20<<10 {
		t.Errorf("goavro found blocks of %v records in %d bytes", blocks, len(file))
	}

	marker := file[len(file)-syncSize:]
	for n := range len(file) {
		if n > 700 && n%97 != 0 && !bytes.HasSuffix(file[:n], marker) {
			continue
		}
		if _, err := scan(file[:n]); err == nil || n >= len(magic) && !strings.Contains(err.Error(), "truncated") {
			t.Fatalf("cut to %d of %d bytes: %v", n, len(file), err)
		}
	}
	if lines, _ := scan(file[:len(file)-1]); len(lines) > 0 {
		t.Errorf("%d events came from blocks that the hash cannot vouch for", len(lines))
	}
}

func TestNoFlippedBitAltersARow(t *testing.T) {
	file := sample("tea", "café", "milk")
	want, name := must(scan(file)), hashName(file)+".avro"
	blocks := bytes.Index(file, file[len(file)-syncSize:])
	for bit := range 8 * len(file) {
		flipped := bytes.Clone(file)
		flipped[bit/8] ^= 1 << (bit % 8)
		if bit/8 >= blocks { // deflate ignores a few bits
			if lines, err := scan(flipped); err != nil && len(lines) > 0 || err == nil && !slices.Equal(lines, want) {
				t.Fatalf("with bit %d flipped: %q, %v", bit, lines, err)
			}
		}
		// Only the object's name vouches for the header.
		if err := new(Scanner).Scan(name, bytes.NewReader(flipped), func(Kind, event.Event) error { return nil }); err == nil {
			t.Fatalf("bit %d was flipped unnoticed", bit)
		}
	}
}

func TestRefusals(t *testing.T) {
	file := sample("a")
	marker := file[len(file)-syncSize:]
	header := file[:bytes.Index(file, marker)+syncSize]

	var bomb, foreign bytes.Buffer
	w := must(flate.NewWriter(&bomb, flate.BestSpeed))
	must(w.Write(make([]byte, MaxBlockBytes+1)))
	_ = w.Close()
	must(goavro.NewOCFWriter(goavro.OCFConfig{W: &foreign, Schema: `"long"`}))
	for want, file := range map[string][]byte{
		"inflates past the limit of 64 MiB": bytes.Join([][]byte{header, {2}, binary.AppendVarint(nil, int64(bomb.Len())), bomb.Bytes(), marker}, nil),
		"past the limit":                    binary.AppendVarint([]byte(magic+"\x02"), 1<<40),
		"Spez did not write":                foreign.Bytes(),
		"upgrade this reader":               bytes.Replace(file, []byte(metaVersion+"\x021"), []byte(metaVersion+"\x023"), 1),
		"goes on after":                     append(bytes.Clone(file), 0),
		"marker":                            append(bytes.Clone(file[:len(file)-1]), ^file[len(file)-1]),
	} {
		if _, err := scan(file); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// The fixture is the first object of version 2: a raw event with extra attributes. Never regenerate it.
func TestFixtureOfVersion2(t *testing.T) {
	var got []string
	err := new(Scanner).Scan("", bytes.NewReader(must(os.ReadFile("testdata/v2.avro"))), func(k Kind, e event.Event) error {
		payload, err := k.Schema.Schema().Convert(nil, k.Format, e.Format, e.Data)
		got = append(got, fmt.Sprintf("%s %s %s %s %v %s", e.Table, e.ID, e.Op, k.Format, e.Extra, payload))
		return err
	})
	if want := `Outbox id0 insert raw [{spez_group g} {type paid}] {"order": "café"}`; strings.Join(got, "\n") != want || err != nil {
		t.Errorf("got %v and %q", err, got)
	}
}
