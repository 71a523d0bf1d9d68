package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestATablesOwnSinkLeavesNothingOfTheFeeds(t *testing.T) {
	s := mustLoad(t, `spez {
		sink = "https://one.example/a"
		webhookHeaders = ["X-Key: one", "Accept: a/b, c:d"]
		tables {
			Jobs { publishToPubSub = false }
			Same { sink = "https://one.example/b" }
			Other { sink = "https://two.example" }
			Both { publishToPubSub = true, sink = "https://two.example" }
			Own { sink = "https://two.example", webhookHeaders = "X-Key: two" }
		}
	}`, "", "")
	if jobs := s.Table("Jobs"); jobs.Sink != Queue || jobs.SinkURL != "" {
		t.Errorf("Jobs goes to %s %s", jobs.Sink, jobs.SinkURL)
	}
	for table, want := range map[string]string{"Same": "map[Accept:[a/b, c:d] X-Key:[one]]", "Other": "map[]",
		"Both": "map[]", "Own": "map[X-Key:[two]]"} {
		if got := fmt.Sprint(s.Table(table).WebhookHeaders); got != want {
			t.Errorf("%s has the headers %s", table, got)
		}
	}
	if got := s.Defaults.HeadersFor("https://jobs.example"); got != nil {
		t.Errorf("another host gets %s", got)
	}
	got := mustLoad(t, "", "SPEZ_WEBHOOK_HEADERS=X-Key:a,b,X-Team:c", "").Defaults.WebhookHeaders
	if fmt.Sprint(got) != "map[X-Key:[a,b] X-Team:[c]]" {
		t.Errorf("a variable gives %s", got)
	}
}

func TestSinkSettingsThatDoNotGoTogether(t *testing.T) {
	const kafka = "--sink kafka://b:9092 --table-name a "
	for args, want := range map[string]string{
		kafka + "--kafka-cert-file c":                              "needs both kafkaCertFile and kafkaKeyFile",
		kafka + "--kafka-mechanism oauthbearer --kafka-password p": "takes no kafkaPassword",
		kafka + "--kafka-compact --ordering-columns c":             "would lose rows",
		kafka + "--kafka-compact --table-name b --topic all":       "would lose rows",
		"--table-name a --webhook-service-account a@b.example":     "needs webhookAudience",
		"--spanner-endpoint http://omni:15000 --spanner-user u":    "with TLS",
		"--spanner-endpoint omni":                                  "use HOST:PORT",
	} {
		if _, err := load(t, "", "", args); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", args, err)
		}
	}
	_, err := load(t, "spez.tables.a { publishToPubSub = false, sink = pubsub }", "", "")
	if err == nil || !strings.Contains(err.Error(), "keep one") {
		t.Errorf("in a table's block: %v", err)
	}
}

func TestOnlyGooglesHostsAreNotOmni(t *testing.T) {
	for endpoint, want := range map[string]string{
		"http://localhost:15000": OmniName, "https://omni.example:15000/": OmniName,
		"spanner.us-east1.rep.googleapis.com:443": "",
	} {
		if s := mustLoad(t, "", "", "--spanner-endpoint "+endpoint); s.InstanceName != want ||
			s.Spanner.Omni() != (want != "") {
			t.Errorf("%s: instance %q of %+v", endpoint, s.InstanceName, s.Spanner)
		}
	}
}
