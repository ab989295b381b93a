"""Reading, unasked, what the user will likely want: after a start, a switch or a job."""

from ..loader.scheduler import Priority
from .add_ons.demand import Demand
from .catalog.catalog import Catalog
from .host import Host
from .outlook import Outlook
from .service import Service
from .warming import Warming

_TRIES = 3  # For each switch. A job may push out what was read, and the disk should come to rest all the same.


class Guessing:
    """Queues the reads of the likeliest next model, of usual add-ons, and of files that a fast load has not kept."""

    def __init__(
        self, service: Service, host: Host, catalog: Catalog, outlook: Outlook, warming: Warming, demand: Demand
    ) -> None:
        self._demand = demand
        self._service = service
        self._host = host
        self._catalog = catalog
        self._outlook = outlook
        self._warming = warming
        self._surroundings: object = None
        self._occasion: object = None
        self._tries = 0
        self._was_working = False

    def tick(self) -> None:
        service, outlook = self._service, self._outlook
        if service.is_loading() or not self._catalog.is_scanned:
            return
        models, is_working = self._catalog.models, self._host.is_working()
        if (surroundings := (id(models), self._host.selected_path(), service.held_files)) != self._surroundings:
            self._surroundings = surroundings
            outlook.update()
        has_finished, self._was_working = self._was_working and not is_working, is_working
        guesses = outlook.guesses if service.reads_ahead else []
        latest = [report.started_at for report in service.log.reports[:1]]
        occasion = guesses, latest, service.store.chosen_budget_bytes, self._selected_names()
        if occasion != self._occasion:
            self._occasion, self._tries = occasion, 0
            paths = {path for choice in guesses for path in choice.paths}
            service.prefetcher.cancel(lambda job: job.priority is Priority.GUESS and job.path not in paths)
        if not self._tries or (has_finished and self._tries < _TRIES):
            self._tries += 1
            if service.reads_ahead:
                self._demand.guess([*(choice.name for choice in guesses), *self._selected_names()])
            for choice in guesses:
                self._warming.guess(choice, Priority.GUESS)
        while service.afterwards.unfilled:
            path = service.afterwards.unfilled.pop()
            for choice in [choice for choice in outlook.order if path in choice.paths][:1]:
                self._warming.guess(choice, Priority.REFILL, only=path)

    def _selected_names(self) -> list[str]:
        selected = self._host.selected_path()
        return [choice.name for choice in self._outlook.order if choice.paths[0] == selected][:1]
