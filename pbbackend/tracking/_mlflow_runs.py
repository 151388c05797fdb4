"""The experiment and the runs that MLflow has for one metrics file."""

from pbbackend.errors import Error
from pbbackend.tracking._client_process import RemoteClient
from pbbackend.tracking._lines import SERVER
from pbbackend.tracking._mlflow_client import FoundExperiment, FoundRun

RUNNING = "RUNNING"

_SOURCE_TAG, _SITE_TAG = "pbbackend.source", "pbbackend.site"


class Runs:
    """A run for each site. They are found by their tags, so none is made twice."""

    def __init__(self, client: RemoteClient, *, experiment: str, name: str, identity: str) -> None:
        self.statuses: dict[str, str] = {}  # By site.
        self._request = client.request
        self._experiment_name = experiment
        self._name = name
        self._identity = identity
        self._experiment = ""
        self._ids: dict[str, str] = {}  # By site.
        self._may_have_missed_a_run = False

    def load(self, *, artifact_uri: str | None) -> None:
        """Creates the experiment if need be, with its artifacts at `artifact_uri`."""
        found = self.find_experiment()
        self._experiment = found or self._request("create_experiment", self._experiment_name, artifact_uri)
        self._find_runs()

    def find_experiment(self) -> str | None:
        """Returns its id. Raises Error if it was deleted."""
        if (reply := self._request("find_experiment", self._experiment_name)) is None:
            return None
        found = FoundExperiment(*reply)
        if found.is_deleted:
            raise Error(
                f"the experiment {self._experiment_name!r} was deleted, and MLflow keeps its name reserved: restore it "
                f"with `mlflow experiments restore --experiment-id {found.id}`, or choose another with "
                "tracking.mlflow_experiment, experiment= or replay's --experiment"
            )
        return found.id

    def _find_runs(self) -> None:
        query, token = f"tags.`{_SOURCE_TAG}` = '{self._identity}'", None
        while True:
            page, token = self._request("search_runs", self._experiment, query, token)
            for run in (FoundRun(*each) for each in page):
                site = run.tags.get(_SITE_TAG, "")
                self._ids[site], self.statuses[site] = run.id, run.status
            if not token:
                break
        self._may_have_missed_a_run = False

    def start(self, site: str, time: float) -> str:
        """Returns the id of the site's run, which is then running, as is the server's. A new one begins at `time`."""
        if self._may_have_missed_a_run:
            self._find_runs()
        parent = None if site == SERVER else self.start(SERVER, time)
        if site not in self._ids:
            tags, name = {_SOURCE_TAG: self._identity, _SITE_TAG: site}, self._name
            if parent is not None:
                tags["mlflow.parentRunId"], name = parent, f"{name}-{site}"
            self._may_have_missed_a_run = True  # The server may make it and fail to answer.
            self._ids[site] = self._request("create_run", self._experiment, int(time * 1000), tags, name)
            self.statuses[site], self._may_have_missed_a_run = RUNNING, False
        self.set_status(site, RUNNING)
        return self._ids[site]

    def set_status(self, site: str, status: str) -> None:
        if self.statuses[site] != status:
            self._request("set_status", self._ids[site], status)
            self.statuses[site] = status

    def is_deleted(self, site: str) -> bool:
        return site in self._ids and self._request("is_deleted", self._ids[site])

    def raise_if_deleted(self, site: str) -> None:
        """The next `start` then makes a new run."""
        if self.is_deleted(site):
            self.find_experiment()
            del self._ids[site], self.statuses[site]
            raise Error(f"the run for {site} was deleted, so a new one gets its later points")
