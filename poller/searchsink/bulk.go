package searchsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"

	"github.com/spez/spez/poller"
)

// target is the document that a part of a bulk request is for, and on what condition.
type target struct {
	Index       string `json:"_index"`
	ID          string `json:"_id"`
	Version     int64  `json:"version,omitempty"`
	VersionType string `json:"version_type,omitempty"`
	IfSeqNo     *int64 `json:"if_seq_no,omitempty"`
	IfTerm      int64  `json:"if_primary_term,omitempty"`
}

// at has the server take a write unless it has a later version. A repeat is then no error.
func (t target) at(version int64) target {
	t.Version, t.VersionType = version, "external_gte"
	return t
}

// bulk is the body of a bulk request.
type bulk struct {
	text  []byte
	parts int
}

func (b *bulk) add(action string, t target, body []byte) {
	b.text = fmt.Appendf(b.text, "{%q:%s}\n", action, encode(t))
	if b.parts++; body != nil {
		b.text = append(append(b.text, body...), '\n')
	}
}

// outcome is the server's answer to a part of a bulk request.
type outcome struct {
	Status int
	Error  *cause
}

// write makes a bulk request. A part that loses to another version fails with conflict, which may be nil.
// Of several errors it returns one that is no document's fault first, so that no row is blamed in an outage.
func (s *Sink) write(ctx context.Context, b bulk, conflict error) error {
	if b.parts == 0 {
		return nil
	}
	var reply struct {
		Errors *bool
		Items  []map[string]outcome // each under its action
	}
	const path = "_bulk?filter_path=errors,items.*.error.type,items.*.error.reason,items.*.status"
	err := s.call(ctx, http.MethodPost, path, b.text, &reply)
	if e, ok := errors.AsType[*serverError](err); ok && e.status == http.StatusRequestEntityTooLarge {
		return poller.Permanent(errors.New("the search server finds it too large: raise http.max_content_length"))
	} else if err != nil {
		return err
	} else if reply.Errors == nil || len(reply.Items) != b.parts {
		return errNoServer
	}
	var refused error
	for _, item := range reply.Items {
		for _, o := range item {
			switch {
			case o.Error == nil:
			case o.Status == http.StatusConflict:
				refused = cmp.Or(refused, conflict)
			case o.Status == http.StatusBadRequest && o.Error.Type != "index_closed_exception":
				refused = cmp.Or(refused, poller.Permanent(refusal(*o.Error)))
			default:
				return newServerError(o.Status, *o.Error).explain()
			}
		}
	}
	return refused
}

// fieldAtFault finds the field in a reason. That comes before any value which the reason quotes.
var fieldAtFault = regexp.MustCompile(`^(?:\[\d+:\d+\] )?[a-z ,]+ \[([\w.]{1,300})\]`)

func refusal(c cause) error {
	text := "the index's mapping refuses it with " + cmp.Or(causeType.FindString(c.Type), "an error")
	if m := fieldAtFault.FindStringSubmatch(c.Reason); m != nil {
		text += ", at field " + m[1]
	}
	return errors.New(text)
}
