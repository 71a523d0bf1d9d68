package queueline

import (
	"bytes"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"

	"github.com/spez/spez/queue"
)

func readAll(text string) (all []Input, err error) {
	for in, err := range Read(strings.NewReader(text)) {
		if err != nil {
			return all, err
		}
		all = append(all, in)
	}
	return all, nil
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const clean = `{"key":"é","payload":"a\r\nb","delay":"90s"}` + "\n\n" + `{"payload_base64":"AP8=","group":"g","deliver_at":"2027-01-31T09:00:00Z"}` + "\n"
	want := []Input{
		{queue.Message{Key: "é", Payload: []byte("a\r\nb"), Delay: 90 * time.Second}, 1},
		{queue.Message{Payload: []byte{0, 255}, Group: "g", DeliverAt: time.Date(2027, 1, 31, 9, 0, 0, 0, time.UTC)}, 3},
	}
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	for name, text := range map[string]string{
		"clean": clean, "BOM": "\uFEFF" + clean, "CRLF": strings.ReplaceAll(clean, "\n", " \r\n"), "UTF-16": utf16, "no last newline": strings.TrimSpace(clean),
	} {
		got, err := readAll(text)
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("%s: %v\n%s", name, err, diff)
		}
	}
}

func TestBadLinesAreNamed(t *testing.T) {
	for line, want := range map[string]string{
		`[{"payload":"a"}]`:                  "not a JSON object",
		`null`:                               "not a JSON object",
		`{`:                                  "one whole object on each line",
		`{"payload":"a"},`:                   "after top-level value",
		`{"paylaod":"a"}`:                    `unknown field "paylaod"`,
		`{"key":7,"payload":"a"}`:            "key has the wrong type",
		`{"payload":7}`:                      "payload has the wrong type",
		`{"key":"a"}`:                        "either payload or payload_base64",
		`{"payload":"","payload_base64":""}`: "either payload or payload_base64",
		`{"payload":"a","Payload":"b"}`:      "given twice",
		`{"payload":"","attributes":{"a":"1","a":"2"}}`:            "given twice",
		`{"payload":"\ud83d\ude00\ud83d"}`:                         "half of a pair",
		`{"payload_base64":"*"}`:                                   "padded base64",
		`{"key":"k","payload":"","if_exists":"ignore"}`:            "fail, skip or replace",
		`{"payload":"","unique_for":"1h"}`:                         "goes by the key",
		`{"payload":"","delay":"5"}`:                               "with a unit",
		`{"payload":"","deliver_at":"01/02/2027"}`:                 "RFC 3339",
		"{\"payload\":\"caf\xe9\"}":                                "not UTF-8",
		`{"payload":"","key":"` + strings.Repeat("k", 1025) + `"}`: "1025 bytes of key",
	} {
		if _, err := readAll("{\"payload\":\"\"}\n" + line); err == nil || !strings.HasPrefix(err.Error(), "line 2: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%.50s: got %v, want %q", line, err, want)
		}
	}
}

func TestEscapesAndJoinedFiles(t *testing.T) {
	got, err := readAll("{\"payload\":\"\"}\n\uFEFF" + `{"payload":"\ud83d\ude00 \\ud83d"}`)
	if err != nil || len(got) != 2 || string(got[1].Payload) != `😀 \ud83d` {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestWhatIsPrintedCanBeRead(t *testing.T) {
	for _, payload := range []string{"", "<text>\n\x00", "\xff\xfe"} {
		var out bytes.Buffer
		l := From(queue.Envelope{Key: "k", Payload: []byte(payload), Attributes: map[string]string{"a": "b"}, SentAt: time.Now()})
		l.Attempts, l.LastError, l.DiedAt = 3, "no", time.Now()
		if err := l.Print(&out); err != nil {
			t.Fatal(err)
		}
		if got, err := readAll(out.String()); err != nil || len(got) != 1 || string(got[0].Payload) != payload || got[0].Attributes["a"] != "b" {
			t.Errorf("%s came back as %+v, %v", &out, got, err)
		}
	}
}

func TestTimesAsPeopleWriteThem(t *testing.T) {
	for _, text := range []string{
		"2027-01-31 09:00:00Z", "2027-01-31T10:00:00+0100", "2027-01-31 10:00:00.000+01", "2027-01-31t09:00:00z",
		"2027-01-31 10:00:00 +0100",
	} {
		got, err := readAll(`{"payload":"","deliver_at":"` + text + `"}`)
		if err != nil || !got[0].DeliverAt.Equal(time.Date(2027, 1, 31, 9, 0, 0, 0, time.UTC)) {
			t.Errorf("%s: %+v, %v", text, got, err)
		}
	}
}

// All that is ever allocated bounds the peak, whenever the collector runs.
func TestALongLineCostsLittleMemory(t *testing.T) {
	for want, line := range map[string]string{
		"":                     `{"payload":"` + strings.Repeat(`\\`, 10<<20) + `"}`,
		"bytes of payload":     `{"payload":"` + strings.Repeat(`\\`, 30<<20) + `"}`,
		"attributes are over":  `{"payload":"","attributes":{` + strings.Repeat(`"a":"",`, 2<<20) + `"b":""}}`,
		"unknown field":        `{"` + strings.Repeat("n", 10<<20) + `":""}`,
		"exceeded max depth":   `{"payload":` + strings.Repeat("[", 10<<20),
		"payload or payload_b": `{"errors":[` + strings.Repeat("{},", 3<<20) + `{}]}`,
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := readAll(line)
		runtime.ReadMemStats(&after)
		if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || len(err.Error()) > 300) {
			t.Errorf("want %q, got %.400v", want, err)
		}
		if used := int(after.TotalAlloc - before.TotalAlloc); used > 5*len(line) {
			t.Errorf("%q: %d bytes for a line of %d", want, used, len(line))
		}
	}
}
