package queueline

import (
	"bytes"
	"maps"
	"testing"

	"github.com/spez/spez/queue"
)

// Whatever is taken can be sent, and comes back whole from its own line.
func FuzzRead(f *testing.F) {
	f.Add(`{"key":"é","kind":"k","payload":"a\r\n\ud83d\ude00","group":"g","attributes":{"a":"b"},"delay":"90s"}`)
	f.Add("\uFEFF" + `{"payload_base64":"AP8=","deliver_at":"2027-01-31T09:00:00Z"}` + "\r\n\n" + `{"key":"k","payload":[1, {"a":2e400}],"if_exists":"replace","unique_for":"1h"}`)
	f.Add("\xff\xfe{\x00\"\x00p\x00a\x00y\x00l\x00o\x00a\x00d\x00\"\x00:\x00\"\x00\"\x00}\x00")
	f.Add(`{"payload":"","state":"dead","errors":[{"attempt":1,"error":"no"}],"sent_at":"2027-01-31T09:00:00Z"}`)
	f.Fuzz(func(t *testing.T, text string) {
		all, _ := readAll(text)
		for _, in := range all {
			var line bytes.Buffer
			if err := From(queue.Envelope{Key: in.Key, Kind: in.Kind, Payload: in.Payload, Group: in.Group, Attributes: in.Attributes}).Print(&line); err != nil || in.Validate() != nil {
				t.Fatalf("%+v: %v, %v", in, err, in.Validate())
			}
			back, err := readAll(line.String())
			if err != nil || len(back) != 1 {
				t.Fatalf("%s: %v", &line, err)
			}
			if b := back[0]; b.Key != in.Key || b.Kind != in.Kind || b.Group != in.Group || !bytes.Equal(b.Payload, in.Payload) || !maps.Equal(b.Attributes, in.Attributes) {
				t.Fatalf("%+v came back as %+v", in, b)
			}
		}
	})
}
